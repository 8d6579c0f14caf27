"""A CPU runs consecutive kernels in one native call."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import firesteel
from firesteel.compat import private
from firesteel.targets.cpu import launch
from tests.eager import check


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def lengths(monkeypatch):
    """Of each chain that is made."""
    seen, chain = [], launch.chain
    monkeypatch.setattr(launch, "chain", lambda *given: seen.append(len(given[0])) or chain(*given))
    return seen


def turns(x):
    """Each kernel needs all of the last one's result."""
    for _ in range(4):
        x = (x - x.mean(0)).softmax(1).sin() * 9
    return x


def test_kernels_between_library_calls_are_one_launch(randn, lengths):
    report = check(lambda x: turns(turns(x).sort().values), randn(300, 400), library=["sort"])
    assert len(lengths) == 2 and sum(lengths) == report["kernels"] >= 16


def test_what_lives_only_within_a_chain_is_one_allocation(randn, monkeypatch):
    sizes, empty = [], private.empty_strided_cpu
    monkeypatch.setattr(private, "empty_strided_cpu", lambda *a: sizes.append(a[0]) or empty(*a))
    check(turns, randn(30, 40))
    assert len(sizes) == 2


def test_one_chain_takes_every_size(randn, lengths):
    first, *later = [(randn(m, n),) for m, n in [(30, 40), (700, 3), (2, 5000), (300, 400)]]
    check(turns, *first, then=later, dynamic=True)
    assert len(lengths) == 1


def test_a_failed_check_ends_the_chain(randn):
    def update(state, table, positions):
        state.add_(table[positions].sum(0).softmax(0).sum())

    state, table = torch.zeros(50), randn(10, 4000)
    compiled = firesteel.compile(update, strict=True)
    compiled(state, table, torch.arange(300) % 10)
    with pytest.raises(IndexError, match="10"):
        compiled(state, table, torch.arange(300) % 11)
    torch.testing.assert_close(state, torch.ones(50))


def test_it_runs_on_more_threads_than_there_are_cores(randn):
    usual = torch.get_num_threads()
    try:
        torch.set_num_threads(24)
        check(turns, randn(1500, 1000), then=[(randn(1500, 1000),)])
    finally:
        torch.set_num_threads(usual)


def test_many_threads_may_be_in_one_chain(randn):
    compiled, inputs = firesteel.compile(turns, strict=True), [randn(300, 400) for _ in range(24)]
    expected = list(map(compiled, inputs))
    with ThreadPoolExecutor(4) as threads:
        assert all(map(torch.equal, threads.map(compiled, inputs), expected))
