"""Kernels reach ATen's threads in each way that this torch offers."""

import sys

import pytest
import torch

from firesteel.targets.cpu import emitter, launch, threads
from firesteel.targets.cpu.threads import Pool
from tests.eager import check

OPENMP = Pool.INTEL_OPENMP if sys.platform == "win32" else Pool.GNU_OPENMP


@pytest.mark.parametrize("pool", [OPENMP, Pool.NONE])
def test_a_torch_without_a_parallel_for_gives_the_same(pool, monkeypatch, request):
    for module in (emitter, threads):
        monkeypatch.setattr(module, "host_pool", lambda: pool)
    launch._imports.cache_clear()
    request.addfinalizer(launch._imports.cache_clear)
    inputs = torch.randn(300, 200), torch.randn(200, 150)
    check(lambda x, w: (x @ w).softmax(1), *inputs, library=None, atol=1e-4, rtol=0)


def test_this_torchs_threads_are_found():
    assert threads.host_pool() is not Pool.NONE
