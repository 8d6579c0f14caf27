from collections import Counter

import pytest

from firesteel.compare.figures import Figures, figures_of, in_steady_seconds
from firesteel.compare.observations import Call, Function, Profile
from firesteel.reporting.measured import Spent, Work

F = Function("f", "a.py", 1)


def timed(*seconds):
    return [Call(F, 0, n, seconds=s, has_compiled=s > 5) for n, s in enumerate(seconds, 1)]


def test_the_wait_is_what_compiling_adds_and_is_won_back_by_the_gain():
    figures = figures_of(timed(3, 2, 2, 2, 2), timed(10.5, 0.5, 20.5, 0.5, 0.5))
    assert (figures.speedup, figures.compile_seconds, figures.break_even_calls) == (4, 30, 20)


def test_a_loss_is_never_won_back_and_one_call_is_not_timed():
    assert figures_of(timed(1, 1, 1), timed(9, 2, 2)).break_even_calls is None
    assert figures_of(timed(1), timed(9)).speedup is None


@pytest.mark.parametrize(
    ("is_on_gpu", "step", "expected"),
    [(False, 13, [8, 2, 3]), (False, 5, [4, 1, 0]), (True, 9, [8, 1, 0])],
)
def test_the_profilers_own_toll_is_taken_off_the_host(is_on_gpu, step, expected):
    works = {Work.KERNEL: 8, Work.PYTHON: 2, Work.LAUNCHING: 50}
    spent = {Spent(("a.py", 2), work): seconds for work, seconds in works.items()}
    profile = Profile(spent, {}, Counter([F]), is_on_gpu)
    steady, _ = in_steady_seconds(profile, {F: Figures((1, step), None, None, 0)})
    assert list(steady.values()) == pytest.approx(expected)


def test_calls_of_several_sizes_are_steady_and_a_busy_machines_are_not():
    eager = timed(1, 1, 2, 4)
    assert figures_of(eager, timed(9, 0.5, 1, 2)).spread == 0
    assert figures_of(eager, timed(9, 0.25, 1, 4)).spread == 0.5
