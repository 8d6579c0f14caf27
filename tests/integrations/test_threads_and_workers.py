"""One compiled model, used from several threads and from a DataLoader's processes."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import firesteel
from tests.integrations import tiny
from tests.integrations.loading import Augmented

pytestmark = pytest.mark.usefixtures("compiles_cleanly")


@pytest.mark.parametrize("training", [False, True])
def test_threads_compile_and_call_one_model_at_once(training):
    model = tiny.perceptron().eval()
    compiled = firesteel.compile(model, strict=True, dynamic=True)
    batches = [torch.randn(rows, 8) for rows in (3, 3, 500, 3000)]
    start = threading.Barrier(len(batches))

    def results(model, batch):
        with torch.set_grad_enabled(training):
            output = model(batch)
        return output, training and torch.autograd.grad(output.mean(), list(model.parameters()))

    def serve(batch):
        expected = results(model, batch)
        start.wait()
        for _ in range(50):
            assert_close(results(compiled, batch), expected)

    # Each call sets this and sets it back, for the whole process in torch 2.10 and 2.11.
    restored = torch._dynamo.config.patch(assume_static_by_default=True)
    with restored, ThreadPoolExecutor(len(batches)) as threads:
        list(threads.map(serve, batches))


needs_fork = pytest.mark.skipif(
    "fork" not in torch.multiprocessing.get_all_start_methods() or torch.cuda.is_available(),
    reason="needs fork, and no GPU: Dynamo reads its random state, which a forked process cannot",
)


@pytest.mark.parametrize(
    "method",
    [pytest.param("fork", marks=needs_fork), pytest.param("spawn", marks=pytest.mark.slow)],
)
def test_loader_workers_run_old_code_and_compile_new(method):
    images = [torch.randn(rows, 300) for rows in (400, 400, 500, 401)]
    eager = Augmented(images, torch.nn.Softmax(1))
    compiled = Augmented(images, firesteel.compile(eager.transform, strict=True))
    assert_close(compiled[0], eager[0])  # The parent's threads and build workers now exist.
    loader = DataLoader(compiled, None, num_workers=2, multiprocessing_context=method, timeout=200)
    assert_close(list(loader), list(eager))
    assert_close(compiled[2], eager[2])


@needs_fork
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_forked_child_can_use_threads_after_a_kernel_has_started_them(request):
    def polynomial(x):
        return ((x * 2 + 1) * x - 3) * x / 7

    def child():
        is_right = torch.allclose(compiled(x), polynomial(x), atol=1e-5)
        sys.exit(not (is_right and torch.ones(1 << 20).sum() == 1 << 20))

    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    compiled, x = firesteel.compile(polynomial, strict=True), torch.randn(20_000)
    compiled(x)
    process = torch.multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0 and torch.get_num_threads() == 2
    assert_close(compiled(x), polynomial(x))
