import gc
import os

import pytest

pytest.register_assert_rewrite("tests.eager", "tests.programs")
# There is a test on each core, so a thread that spins takes time from another.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


# These test nothing else, and may import what an older torch does not have.
_FILES_OF_FEATURES = {
    "BLOCKS": ["capture/blocks/*"],
    "WARM_START": [
        *(f"cache/test_{name}.py" for name in "custom_ops distributed pickling".split()),
        *(f"cache/test_{name}.py" for name in "stored_frames subclasses traced_code".split()),
        "cache/test_warm_start.py",
        "contain/test_faults_on_a_warm_start.py",
    ],
    "FLAT_GUARDS": ["capture/test_flat_guards.py"],
}


def pytest_ignore_collect(collection_path):
    from firesteel.compat.releases import Feature

    lacking = (files for name, files in _FILES_OF_FEATURES.items() if not Feature[name].is_on)
    return any(collection_path.match(each) for files in lacking for each in files) or None


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the compiler's tests run: cpu or cuda")


def pytest_configure(config):
    if config.getoption("--device") != "cpu":
        import torch

        # Importing torch's op database freezes such flags, so no test can set this one itself.
        torch.backends.cudnn.allow_tf32 = False


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk torch, transformers and diffusers again


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture
def gpu(device):
    if device == "cpu":
        pytest.skip("needs a GPU: make test-gpu")
    return device


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def randn(device):
    """Seeded random tensors on the device under test."""
    import torch

    generator = torch.Generator().manual_seed(0)

    def make(*shape, dtype=torch.float32, grad=False):
        values = torch.randn(shape, generator=generator, dtype=torch.float64)
        values = values if dtype.is_floating_point else values * 20
        if not dtype.is_signed:
            values = values > 0 if dtype is torch.bool else values.abs()
        return values.to(device=device, dtype=dtype).requires_grad_(grad)

    return make


@pytest.fixture(scope="module")
def mesh():
    """Of this process alone."""
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def own_graphs(request):
    """Tests share built kernels, but none sees another's report or takes a graph that it cached."""
    import torch

    import firesteel

    firesteel.reset()
    # Before torch 2.8, a reset does not forget that another backend has passed over this code.
    torch._dynamo.eval_frame.reset_code(torch.nn.Sequential.forward.__code__)
    with torch.compiler.config.patch(cache_key_tag=request.node.nodeid):
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test that sets up a compiler must get code out of it, or say that it expects none."""
    from firesteel.api.backend import Backend
    from firesteel.api.process import JOURNAL
    from firesteel.reporting.records import GraphRecord

    backends, records = [], []
    with pytest.MonkeyPatch.context() as patch:
        check = Backend.__post_init__
        patch.setattr(Backend, "__post_init__", lambda self: backends.append(self) or check(self))
        patch.setattr(JOURNAL, "sinks", [lambda _key, record: records.append(record)])
        outcome = yield
    graphs = [record for record in records if isinstance(record, GraphRecord)]
    has_kernels = any(graph.kernels for graph in graphs)
    if item.get_closest_marker("no_kernels"):
        assert not has_kernels, "this test is marked as generating none"
    elif any(backend.foreign for backend in backends):
        assert graphs, "no graph was compiled"
    elif backends:
        assert has_kernels, "no kernel was generated: mark the test `no_kernels` if that is meant"
    return outcome
