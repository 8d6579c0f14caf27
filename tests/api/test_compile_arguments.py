"""The ways in: `firesteel.compile`, the entry point, and the arguments that they take."""

import subprocess
import sys

import pytest
import torch

import firesteel
from tests.marks import since


def facts():
    return firesteel.report().to_dict()


def run_python(source):
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_report_is_the_function_whatever_is_imported_first_and_torch_is_not_imported():
    run_python(
        "import firesteel.reporting.records, sys, firesteel\n"
        "from firesteel.reporting.records import Event\n"
        "from firesteel import report\n"
        "assert report().to_dict()['graphs'] == 0 and 'torch' not in sys.modules"
    )


def test_decorator_with_and_without_arguments():
    @firesteel.compile
    def double(x):
        """Twice x."""
        return x * 2

    class Scaler:
        @firesteel.compile(strict=True, dynamic=True, fullgraph=True, mode="max-autotune")
        def triple(self, x):
            return x * 3

    assert (double.__name__, double.__doc__) == ("double", "Twice x.")
    assert [Scaler().triple(double(torch.ones(n))).sum() for n in (2, 2)] == [12, 12]
    assert Scaler().triple(torch.ones(5)).sum() == 15
    assert facts()["graphs"] == 2


def test_reset_forgets_the_report_and_the_code():
    compiled = firesteel.compile(lambda x: x + 1)
    compiled(torch.ones(2))
    firesteel.reset()
    assert facts()["graphs"] == 0
    compiled(torch.ones(2))
    assert facts()["graphs"] == 1


def test_compiling_a_function_again_reuses_its_code():
    def function(x):
        return x + 1

    for _ in range(3):
        firesteel.compile(function)(torch.ones(2))
    assert facts()["graphs"] == 1


@pytest.mark.no_kernels("compiling is switched off")
def test_disable_compiles_nothing():
    assert firesteel.compile(torch.nn.ReLU(), disable=True)(torch.ones(1)) == 1
    assert facts()["graphs"] == 0


@pytest.mark.no_kernels("the frame is refused")
def test_fullgraph_raises_at_a_graph_break():
    with pytest.raises(torch._dynamo.exc.Unsupported):
        firesteel.compile(lambda x: x if x.sum() > 0 else -x, fullgraph=True)(torch.ones(2))


@since(2, 8, lacking="guard_filter_fn")
@pytest.mark.parametrize("compile", [firesteel.compile, torch.compile])
def test_inductors_options_give_one_warning(compile):
    def two_graphs(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2

    filtered = []

    def keep_all(guards):
        filtered.append(guards)
        return [True] * len(guards)

    options = {"epilogue_fusion": True, "max_autotune": True, "guard_filter_fn": keep_all}
    with pytest.warns(UserWarning, match="epilogue_fusion, max_autotune$") as caught:
        assert compile(two_graphs, backend="firesteel", options=options)(torch.ones(1)) == 4
    assert sum("Inductor" in str(each.message) for each in caught) == 1
    assert facts()["graphs"] == len(filtered) == 2


def test_mode_and_options_reach_another_backend():
    given = []

    def backend(module, example_inputs, **settings):
        given.append(settings)
        return module.forward

    firesteel.compile(lambda x: x + 1, backend=backend, mode="fast")(torch.ones(1))
    firesteel.compile(lambda x: x + 2, backend=backend, options={"level": 3})(torch.ones(1))
    assert given == [{"mode": "fast"}, {"options": {"level": 3}}]


@pytest.mark.no_kernels("the arguments are refused")
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fullgrahp": True}, TypeError, "fullgrahp"),
        ({"mode": "fastest"}, RuntimeError, "fastest.*reduce-overhead"),
        ({"mode": "default", "options": {}}, RuntimeError, "mode or options"),
        ({"backend": "nonesuch"}, Exception, "nonesuch"),
        ({"backend": "math:nonesuch"}, ValueError, "math:nonesuch"),
        ({"backend": 3}, TypeError, "name or a callable"),
        ({"model": "resnet"}, TypeError, "module or a function"),
    ],
)
def test_mistakes_are_raised_at_once(arguments, error, message):
    with pytest.raises(error, match=message):
        firesteel.compile(**arguments)


def test_moved_private_modules_give_warnings_and_eager_results():
    done = run_python(
        "import sys, torch\n"
        "torch.compiler.list_backends()\n"
        "sys.modules['torch._dynamo.types'] = None\n"
        "assert torch.compile(lambda x: x + 1, backend='firesteel')(torch.ones(1)) == 2"
    )
    assert done.stderr.count("has no usable torch._dynamo.convert_frame:CatchErrorsWrapper") == 1
    assert done.stderr.count("It runs in eager mode. A newer Firesteel may know this version") == 1
