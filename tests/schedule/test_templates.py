"""Many pieces cost few kernels."""

import pytest
import torch

from firesteel.api.process import JOURNAL
from firesteel.ir.printer import canonical_text
from firesteel.schedule.templates import MOST_SPECIALISED, instances_of
from tests.eager import check
from tests.lowered import gpu_programs

COUNT = 48


def sources():
    return {kernel.code for graph in JOURNAL.snapshot().graphs for kernel in graph.kernels}


@pytest.mark.no_kernels
@pytest.mark.parametrize("join", [torch.cat, torch.stack])
def test_a_long_join_is_one_library_call(randn, join):
    pieces = [randn(3, 5, grad=True) for _ in range(COUNT)]
    check(lambda *xs: join(xs, 1), *pieces, library=["cat", "stack"], kernels=False, exact=True)


def test_pieces_of_many_lengths_share_their_kernels(randn):
    pieces = [randn(2, 41 + 2 * n, grad=True) for n in range(COUNT)]
    check(lambda *xs: torch.cat([x.sin() for x in xs], 1), *pieces, library=["cat"])
    assert len(sources()) <= 4


def test_reductions_of_many_lengths_share_a_kernel(randn):
    pieces = [randn(41 + 2 * n) for n in range(COUNT)]
    check(lambda *xs: [x.mul_(2).square().sum() for x in xs], *pieces)
    assert len(sources()) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_rows_written_in_a_loop_share_a_kernel(randn, dynamic):
    def fill(table, row, weight):
        for position in range(COUNT):
            row = (row @ weight).tanh()
            table[position] = row
        return row

    inputs = [(randn(COUNT + 2, n), randn(n), randn(n, n) / 8) for n in (16, 11)]
    check(fill, *inputs[0], then=inputs[1:] * dynamic, dynamic=dynamic, library=None)
    assert len(sources()) <= 6


def test_a_few_kernels_keep_their_own_numbers():
    def instances(count):
        pieces = [torch.randn(40 + 8 * n + 256) for n in range(count)]
        (program,) = gpu_programs(lambda *xs: [x.sin() for x in xs], *pieces)
        return instances_of(program.kernels)

    assert all(each.template is kernel for kernel, each in instances(MOST_SPECIALISED).items())
    assert len({each.template for each in instances(MOST_SPECIALISED + 1).values()}) == 1


def test_layers_with_symbols_of_their_own_share_their_kernels(device, randn):
    def layer(cache, picks):
        grown = torch.cat([cache, cache[picks].flip(0)])
        return (grown - grown.mean(0)).t().flatten()[::3].exp()

    def caches(lengths, device):
        pairs = [(randn(n, 6).to(device), torch.arange(m, device=device)) for n, m in lengths]
        for tensor in (tensor for pair in pairs for tensor in pair):
            torch._dynamo.mark_dynamic(tensor, 0)
        return pairs

    def layers(*pairs):
        return [layer(*pair) for pair in pairs]

    alike, apart = [(20, 5)] * 6, [(30 - 4 * n, 2 + n) for n in range(6)]
    check(layers, *caches(alike, device), then=[caches(apart, device)])
    (program,) = gpu_programs(layers, *caches(alike, "cpu"), dynamic=None)
    templates = [each.template for each in instances_of(program.kernels).values()]
    # Of two symbols in one sum, either may come first.
    assert len(set(map(canonical_text, templates))) <= 2 * len(templates) // 6
