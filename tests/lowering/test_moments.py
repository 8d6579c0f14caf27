"""Variances and norms on constant, offset, huge and tiny data."""

import pytest
import torch
import torch.nn.functional as F

import firesteel
from firesteel.ir.sweeps import plan_sweeps, without_firsts
from firesteel.runtime.interpreter import interpret
from tests.eager import check
from tests.lowered import CPU, GPU, plain_graphs, scheduled

# Rows that are written out, short, ragged and split; columns that are whole and split.
SHAPES = [
    ((3, 5), 1),
    ((9, 50), 1),
    ((9, 701), 1),
    ((2, 140_001), 1),
    ((100, 4), 0),
    ((5003, 7), 0),
]


def constants(dtype):
    return [
        value for value in (0.1, -0.7, 6e4, 1e-30, 1e30, 3e38) if value < torch.finfo(dtype).max
    ]


def assert_exact_for_constants(var_mean, shape, dtype, device):
    for value in constants(dtype):
        x = torch.full(shape, value, dtype=dtype, device=device)
        variance, mean = var_mean(x)
        assert not variance.any()
        assert (mean == x[0, 0]).all()


def assert_accurate(var_mean, x, dim):
    offset, outlier = x + 1e6, x.clone()
    outlier.select(dim, 0).fill_(1e5)
    for data, tolerance in ((offset, 2e-3), (outlier, 1e-5)):
        (variance, mean), expected = var_mean(data), torch.var_mean(data.double(), dim)
        torch.testing.assert_close(variance.double(), expected[0], rtol=tolerance, atol=0)
        # A norm divides the mean's error by the deviation.
        assert ((mean - expected[1]).abs() < 1e-7 * mean.abs() + 4e-6 * variance.sqrt()).all()


def test_a_constant_column_passes_the_usual_test_for_zero(randn):
    def standardise(x):
        deviation = x.std(0)
        return (x - x.mean(0)) / deviation.masked_fill(deviation == 0, 1)

    x = randn(100, 4)
    x[:, 0], x[:, 3] = 0.3, 0.1
    check(standardise, x)


@pytest.mark.parametrize(("shape", "dim"), SHAPES)
def test_moments_are_exact_for_constants_and_survive_offsets_and_outliers(
    randn, device, shape, dim
):
    var_mean = firesteel.compile(lambda x: torch.var_mean(x, dim), strict=True, dynamic=False)
    assert_exact_for_constants(var_mean, shape, torch.float32, device)
    assert_accurate(var_mean, randn(*shape) * 4, dim)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_types_and_symbolic_sizes_are_exact_for_constants(device, dtype):
    var_mean = firesteel.compile(lambda x: torch.var_mean(x, 0), strict=True, dynamic=True)
    for shape in ((3001, 5), (3, 70)):
        assert_exact_for_constants(var_mean, shape, dtype, device)


@pytest.mark.no_kernels
@pytest.mark.parametrize(("shape", "dim"), SHAPES)
def test_a_gpus_schedule_is_as_exact_without_float64(shape, dim):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 4
    [(graph, _, _)] = plain_graphs(lambda x: torch.var_mean(x, dim), x, device=GPU)
    program = scheduled(graph, GPU)
    assert all(node.dtype.name != "float64" for each in program.kernels for node in each.nodes)
    assert_exact_for_constants(lambda x: interpret(program, [x]), shape, torch.float32, "cpu")
    assert_accurate(lambda x: interpret(program, [x]), x, dim)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_norms_of_constants_are_zero_with_a_tiny_eps(device, layout):
    def norms(x, mean, variance):
        return (
            F.layer_norm(x, x.shape[1:], eps=1e-30),
            F.group_norm(x, 2, eps=1e-30),
            F.instance_norm(x, eps=1e-30),
            torch.batch_norm(x, None, None, mean, variance, True, 1.0, 0.0, False),
        )

    compiled = firesteel.compile(norms, strict=True)
    for value in constants(torch.float32):
        x = torch.full((3, 6, 7, 11), value, device=device).contiguous(memory_format=layout)
        mean, variance = torch.ones(6, device=device), torch.ones(6, device=device)
        results = compiled(x.requires_grad_(), mean, variance)
        assert not any(each.any() for each in (*results, variance))
        assert (mean == x[0, :, 0, 0]).all()
        assert torch.autograd.grad(results, x, [torch.ones_like(x)] * 4)[0].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_deviation_has_eagers_range(randn, device, dtype):
    spreads = (1e17, 1e-15) if device != "cpu" else (1e19, 1e30, 5e37, 1e-30)
    first, *others = [(randn(20, 77, dtype=dtype) * spread,) for spread in spreads]
    tolerance = {"rtol": 8 * torch.finfo(dtype).eps, "atol": 0}
    check(lambda x: (x.std(0), x.std(1), x[:, :3].std(1)), *first, then=others, **tolerance)


def test_a_layer_norm_whose_variance_overflows_stays_finite(randn):
    norm = firesteel.compile(lambda x: F.layer_norm(x, (701,)), strict=True)
    assert all(norm(randn(4, 701) * spread).isfinite().all() for spread in (1e30, 5e37))


def test_infinity_and_nan_spoil_only_their_own_row(randn):
    x = randn(6, 90)
    x[0, 0], x[1, 40], x[2, 0], x[3, 89] = torch.inf, -torch.inf, torch.nan, torch.nan
    check(lambda x: (x.var(1), x[:, :4].var(1), F.layer_norm(x, (90,))), x)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_rows_of_one_element_and_of_none(randn):
    def moments(x):
        return (
            torch.var_mean(x[:, :1], 1),
            x[:, :1].std(1, correction=0),
            torch.var_mean(x[:, 9:], 1),
        )

    check(moments, randn(3, 9))
    check(lambda x: torch.var_mean(x[:, 9:], 1), randn(3, 40), then=[(randn(3, 9),)], dynamic=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_norms_that_fuse_with_their_input_and_each_other(randn, dynamic):
    def block(x, y):
        x.add_(y)
        return F.layer_norm(F.layer_norm(x, x.shape[1:]).tanh(), x.shape[1:])

    report = check(block, randn(5, 3, 70), randn(3, 1), dynamic=dynamic, rtol=1e-5, atol=1e-5)
    assert report["kernels"] <= 2


@pytest.mark.no_kernels
@pytest.mark.parametrize("target", [CPU, GPU])
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_pivot_costs_no_sweep(target, dynamic):
    def norm(x, bias):
        return F.group_norm(x + bias, 2)

    inputs = torch.randn(20, 6, 50), torch.randn(6, 1)
    [(graph, _, _)] = plain_graphs(norm, *inputs, device=target, dynamic=dynamic)
    kernels = scheduled(graph, target).kernels
    assert sum(len(plan_sweeps(without_firsts(each)).sweeps) for each in kernels) == 3
