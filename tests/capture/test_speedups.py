import gc
import threading

import pytest
import torch

import firesteel
from firesteel.capture.speedups import collecting_rarely


def test_compiles_that_overlap_leave_the_garbage_collectors_threshold_as_it_was():
    usual, first_is_in, second_is_in = gc.get_threshold(), threading.Event(), threading.Event()

    def first():
        with collecting_rarely():
            first_is_in.set()
            second_is_in.wait()

    thread = threading.Thread(target=first)
    thread.start()
    first_is_in.wait()
    with collecting_rarely():
        assert gc.get_threshold()[0] > usual[0]
        second_is_in.set()
        thread.join()
    assert gc.get_threshold() == usual


@pytest.mark.no_kernels("compiling is interrupted")
def test_an_interrupted_compile_leaves_it_as_it_was():
    def interrupted(_module, _inputs):
        raise KeyboardInterrupt

    usual = gc.get_threshold()
    with pytest.raises(KeyboardInterrupt):
        firesteel.compile(lambda x: x + 1, backend=interrupted)(torch.ones(1))
    assert gc.get_threshold() == usual
