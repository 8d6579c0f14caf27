"""A setting that compiled code changes governs the ops after it, and no others."""

import pytest
import torch

from tests.programs import compare, matches_eager


@pytest.fixture(autouse=True)
def restored():
    dtype, mkldnn = torch.get_default_dtype(), torch.backends.mkldnn.enabled
    yield
    torch.set_default_dtype(dtype)
    torch._C._set_mkldnn_enabled(mkldnn)


class Precision:
    def __init__(self, dtype):
        self.dtype, self.before = dtype, torch.get_default_dtype()

    def __enter__(self):
        torch.set_default_dtype(self.dtype)

    def __exit__(self, *error):
        torch.set_default_dtype(self.before)


@matches_eager(rules=["global_setting"], needs=["at_setters"])
def test_the_default_type_is_switched_inside_a_loop(compile):
    def shifted(x):
        return x + torch.ones(5)

    def ramps(x):
        results = []
        for dtype in (torch.float64, torch.bfloat16):
            with Precision(dtype):
                results.append(torch.linspace(0, 1, 5))
        return results, shifted(x)

    step = compile(ramps)
    return step(torch.randn(5)), step(torch.randn(5)), torch.ones(1)


@torch.library.custom_op("firesteel_tests::uses_mkldnn", mutates_args=())
def uses_mkldnn(x: torch.Tensor) -> torch.Tensor:
    return x + torch.backends.mkldnn.enabled


uses_mkldnn.register_fake(torch.empty_like)


@matches_eager(rules=["global_setting"], needs=["at_backend_flags"])
def test_a_backends_flag_is_set_before_the_ops_that_follow(compile):
    def without(x):
        torch.backends.mkldnn.enabled = False
        return uses_mkldnn(x).sin()

    with torch.backends.__allow_nonbracketed_mutation():
        torch.backends.mkldnn.enabled = True
        return compile(without)(torch.ones(2))


@pytest.mark.no_kernels("it runs as Python")
def test_under_fullgraph_a_function_that_changes_a_setting_runs_as_python():
    def in_doubles(x):
        torch.set_default_dtype(torch.float64)
        ones = torch.ones(2)
        torch.set_default_dtype(torch.float32)
        return x + ones

    def program(compile):
        step = compile(in_doubles, fullgraph=True)
        return [step(torch.randn(2)) for _ in range(2)]

    _, [warning] = compare(program, faults=["capture"], rules=["global_setting"], kernels=False)
    assert "fullgraph=True forbids a break, so in_doubles now runs as Python" in warning
