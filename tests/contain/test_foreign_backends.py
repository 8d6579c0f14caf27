"""Any backend's faults are found by search, and cost only the ops to blame."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.compat.releases import RELEASE
from firesteel.ir.origin import CompilerError
from tests.programs import compare, leaf, stages

STAGES = {"compiling": "backend", "running": "launching"}


def names_in(module):
    calls = [node.target for node in module.graph.nodes if node.op.startswith("call_")]
    return [getattr(target, "__name__", target).partition(".")[0] for target in calls]


class Picky:
    """A backend that fails on graphs with all of certain ops, and notes the ops that it runs."""

    def __init__(self, *ops, when="compiling"):
        self.ops, self.when, self.ran = set(ops), when, []

    def __call__(self, module, example_inputs):
        names = names_in(module)
        is_bad = self.ops <= set(names)
        if is_bad and self.when == "compiling":
            raise NotImplementedError("no such op")

        def run(*inputs):
            results = module.forward(*inputs)
            if is_bad and self.when == "running":
                raise AssertionError("died after writing")
            self.ran += names
            if is_bad and self.when == "silently":
                return [
                    r * 1.01 if torch.is_tensor(r) and r.is_floating_point() else r for r in results
                ]
            return results

        return run


def sixty_ops(x):
    for step in range(30):
        x = (x.erf() if step == 17 else x.sin()) + 0.5
    return x


@pytest.mark.parametrize(
    ("when", "stage"), [("compiling", "backend"), ("running", "launching"), ("silently", "verify")]
)
def test_one_bad_op_in_sixty_leaves_the_others_compiled(when, stage):
    backend = Picky("erf", when=when)

    def program(compile):
        compiled = compile(sixty_ops)
        first = compiled(torch.randn(5))
        backend.ran.clear()
        return first, compiled(torch.randn(5))

    report, [warning] = compare(program, faults=[stage], backend=backend, verify=when == "silently")
    assert len(backend.ran) == 59
    [fallback] = report["fallbacks"]
    line = sixty_ops.__code__.co_firstlineno + 2
    assert [fallback[key] for key in ("stage", "op", "file", "line")] == [
        stage,
        "erf",
        __file__,
        line,
    ]
    assert len(warning.splitlines()) <= 5
    for part in (stage, "erf", f"{__file__}:{line}", "eager mode", "firesteel minify"):
        assert part in warning


def test_fault_that_needs_two_ops_costs_one():
    backend = Picky("erf", "tanh")
    report, _ = compare(
        lambda compile: compile(lambda x: x.sin().erf().cos().tanh().exp())(torch.randn(3)),
        faults=["backend"],
        backend=backend,
    )
    assert stages(report) == ["backend"]
    assert backend.ran == ["sin", "erf", "cos", "exp"]


def test_op_that_fails_everywhere_gives_one_warning():
    backend = Picky("sin")
    _, warned = compare(
        lambda compile: compile(sixty_ops)(torch.randn(5)), faults=["backend"], backend=backend
    )
    assert len(warned) == 1
    assert sorted(set(backend.ran)) == ["add", "erf"] and len(backend.ran) == 31


@pytest.mark.no_kernels("the backend refuses every graph")
def test_backend_that_compiles_nothing_is_soon_given_up():
    attempts = []

    def broken(module, example_inputs):
        attempts.append(module)
        raise OSError("no compiler found")

    def varied(x):
        for _ in range(20):
            x = x.sin().cos().tanh().exp().neg().abs()
        return x

    report, warned = compare(
        lambda compile: compile(varied)(torch.randn(3)),
        faults=["backend"],
        kernels=False,
        backend=broken,
    )
    assert len(warned) == len(report["fallbacks"]) == 1
    assert len(attempts) < 30


@pytest.mark.parametrize("when", ["compiling", "running"])
def test_effects_happen_once(when):
    def program(compile):
        log, counter = [], torch.zeros(3)

        def step(counter):
            log.append("step")
            counter += torch.rand(3)
            return counter.erf() * torch.rand(3)

        compiled = compile(step)
        return compiled(counter), compiled(counter), counter, log, torch.rand(1)

    report, _ = compare(program, faults=[STAGES[when]], backend=Picky("erf", when=when))
    assert [fallback["op"] for fallback in report["fallbacks"]] == ["erf"]


@pytest.mark.parametrize("when", ["compiling", "running"])
def test_pieces_keep_modes_symbolic_sizes_and_gradients(when):
    def model(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            left, right = (x @ weight).chunk(2, 1)
            with torch.no_grad():
                scale = (left.erf() @ weight[:2]).float().mean()
            product = (right @ weight[2:]).float()
        return product.reshape(len(x) * 2, 2) * scale

    def program(compile):
        compiled, weight = compile(model, dynamic=True), leaf(4, 4)
        results = [compiled(torch.randn(rows, 4), weight) for rows in (3, 6)]
        return results, torch.autograd.grad(results[1].sum(), weight), torch.is_grad_enabled()

    backend = Picky("erf", when=when)
    report, _ = compare(program, faults=[STAGES[when]], backend=backend)
    assert len(report["fallbacks"]) == 1 and not report["recompiles"]
    assert "matmul" in backend.ran


@torch.library.custom_op("firesteel_tests::column_major", mutates_args=())
def column_major(x: torch.Tensor) -> torch.Tensor:
    return x.t().contiguous().t()


column_major.register_fake(lambda x: x.new_empty(x.shape))


def test_piece_gets_the_strides_that_it_was_compiled_for():
    seen = []

    def backend(module, example_inputs):
        if "column_major" in names_in(module):
            raise NotImplementedError
        return lambda x: seen.append(x.stride()) or module.forward(x)

    compare(
        lambda compile: compile(lambda x: column_major(x) * 2)(torch.randn(2, 3)),
        faults=["backend"],
        backend=backend,
    )
    assert seen == [(3, 1)]


def test_op_after_one_with_wrong_fake_strides_is_not_blamed():
    def backend(module, example_inputs):
        def run(x):
            assert x.is_contiguous() and "column_major" not in names_in(module)
            return module.forward(x)

        return run

    def program(compile):
        return compile(lambda x: column_major(x) * 2)(torch.randn(2, 3))

    report, _ = compare(program, faults=["launching"], backend=backend)
    assert [fallback["op"] for fallback in report["fallbacks"]] == [
        "firesteel_tests.column_major.default"
    ]


@pytest.mark.parametrize(("when", "stage"), [("compiling", "backend"), ("running", "launching")])
def test_fault_in_a_backward_graph(when, stage):
    def boxed(compiler):
        def compile_graph(module, example_inputs):
            run = compiler(module, example_inputs)
            call = lambda inputs: run(*inputs)  # noqa: E731
            call._boxed_call = True
            return call

        return compile_graph

    def program(compile):
        weight, compiled = leaf(4), compile(lambda w: (w.sin().tanh() * 3).sum())
        for _ in range(2):
            compiled(weight).backward()
        return weight.grad

    stage = stage if RELEASE >= (2, 10) else "launching"  # Backward is compiled when it is run.
    backend = aot_autograd(fw_compiler=boxed(Picky("tanh_backward", when=when)))
    report, _ = compare(program, faults=[stage], backend=backend)
    assert [(each["stage"], each["op"]) for each in report["fallbacks"]] == [(stage, "tanh")]


@pytest.mark.no_kernels("strict mode raises before any is loaded")
@pytest.mark.parametrize("when", ["compiling", "running"])
def test_strict_raises_and_names_the_op(when):
    compiled = firesteel.compile(sixty_ops, backend=Picky("erf", when=when), strict=True)
    with pytest.raises(CompilerError, match="failed for erf") as caught:
        compiled(torch.randn(3))
    assert isinstance(caught.value.__cause__, NotImplementedError | AssertionError)


def test_users_error_is_no_fault_of_the_backend():
    compiled = firesteel.compile(lambda x, index: x[index], backend="aot_eager")
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        compiled(torch.ones(3), torch.tensor([7]))
    assert not firesteel.report().to_dict()["fallbacks"]


refuses_erf = Picky("erf")


def test_backend_can_be_named_by_module_and_function():
    def program(compile):
        return compile(lambda x: x.erf() + 1)(torch.randn(2))

    report, _ = compare(program, faults=["backend"], backend=f"{__name__}:refuses_erf")
    assert stages(report) == ["backend"]


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
@pytest.mark.skipif(not (2, 13) <= RELEASE <= (2, 15), reason="its strides are right there")
def test_inductors_wrong_strides_for_the_fused_encoder_layer():
    def program(compile):
        layer = nn.TransformerEncoderLayer(16, 4, 32, batch_first=True).eval()
        with torch.no_grad():
            return compile(lambda frames: layer(frames.mT)[:, 0])(torch.randn(2, 16, 9))

    report, _ = compare(program, faults=["launching"], backend="inductor")
    assert [each["op"] for each in report["fallbacks"]] == ["_transformer_encoder_layer_fwd"]


def test_checkpoint_left_to_eager_mode_repeats_its_dropout():
    def program(compile):
        def loss(x):
            return checkpoint(lambda x: F.dropout(x.sin()), x, use_reentrant=False).square().sum()

        x = leaf(50)
        return torch.autograd.grad(compile(loss)(x), x)

    report, _ = compare(program, faults=["backend"], backend=Picky("tag_activation_checkpoint"))
    assert stages(report) == ["backend"]
