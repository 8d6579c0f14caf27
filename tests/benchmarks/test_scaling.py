"""Compiling takes work in proportion to the graph. Work is counted in calls of Python functions."""

import sys

import pytest

from benchmarks.large_graphs import SHAPES
from firesteel.capture.reader import read_graph
from firesteel.lowering.updates import Updates
from tests.lowered import CPU, scheduled


def calls_of(work):
    count = 0

    def note(_frame, _event, _argument):
        nonlocal count
        count += 1

    earlier = sys.gettrace()
    sys.settrace(note)
    try:
        work()
    finally:
        sys.settrace(earlier)
    return count


def calls_to_schedule(module):
    return calls_of(lambda: scheduled(read_graph(module, "inference"), CPU))


@pytest.mark.parametrize("name", SHAPES)
def test_three_times_the_graph_takes_about_three_times_the_work(name):
    shape = SHAPES[name]
    small, large = (shape.trace(shape.large // 50 * times) for times in (1, 3))
    assert calls_to_schedule(large) < 3.6 * calls_to_schedule(small)


def test_one_result_of_a_list_op_is_no_reader_of_the_others():
    small, large = (read_graph(SHAPES["sgd_foreach"].trace(n), "inference") for n in (40, 120))
    assert calls_of(lambda: Updates(large)) < 3.6 * calls_of(lambda: Updates(small))
