import pytest
import torch
import torch.nn.functional as F

from firesteel.compat.releases import RELEASE
from tests.eager import check, special_values

UNARY = (
    "abs acos asin atan ceil cos cosh erf erfc exp exp2 expm1 floor frac isinf isnan log log10 "
    "log1p log2 neg reciprocal relu round rsqrt sigmoid sign signbit sin sqrt tanh trunc nan_to_num"
)
BINARY = (
    "add sub mul div maximum minimum fmax fmin copysign atan2 pow eq ne lt le gt ge logical_and "
    "logical_xor xlogy logaddexp"
)
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def each_of(names):
    functions = [getattr(torch, name) for name in names.split()]
    return lambda *operands: [function(*operands) for function in functions]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_special_values_survive(device, dtype):
    x = special_values(dtype, device)
    # Before that, eager mode takes the log1p and the pow of the largest number for infinite.
    check(each_of(UNARY if RELEASE >= (2, 8) else UNARY.replace(" log1p", "")), x)
    binary = BINARY if RELEASE >= (2, 8) else BINARY.replace(" pow", "")
    check(each_of(binary), x[:, None].clone(), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rarer_functions_neither_overflow_nor_cancel(device, dtype):
    def rarer(x):
        # On a GPU, eager's own `hypot` overflows at the very largest float.
        pairs = each_of("hypot logaddexp2")(x[:, None] * 4, x / 2)
        rounded = [x.round(decimals=decimals) for decimals in (2, -1)]
        return *pairs, *rounded, *each_of("asinh acosh atanh")(x), torch.special.entr(x)

    x = torch.cat([special_values(dtype, device), torch.tensor([1.001, 3e-9, 2e9], device=device)])
    check(rarer, x[x.abs() != torch.finfo(dtype).tiny / 4], rtol=2e-6, atol=1e-30)


def test_signed_zeros_survive(device):
    def arithmetic(x):
        return x + 0, x * 1, -x, x.trunc(), x - x, torch.zeros_like(x) + x, x * 0, x.round()

    check(arithmetic, special_values(torch.float32, device), exact=True)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_divide_and_shift_as_in_eager(randn, dtype):
    def arithmetic(a, b):
        divisor, count = torch.where(b == 0, 3, b), b % 7
        quotients = (
            a // divisor,
            a % divisor,
            a.fmod(divisor),
            a.div(divisor, rounding_mode="trunc"),
        )
        return (
            *quotients,
            a * b * 77,
            a**3,
            a << count,
            a >> count,
            ~a ^ b,
            a.abs(),
            a / divisor,
            a < b,
        )

    check(arithmetic, randn(67, dtype=dtype), randn(67, dtype=dtype), rtol=1e-6, atol=0)


def test_integer_division_by_zero_raises(device):
    if device != "cpu":
        pytest.skip("eager does not check on a GPU")
    import firesteel

    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        firesteel.compile(torch.floor_divide, strict=True)(torch.arange(5), torch.arange(5))


def test_a_gpu_divides_integers_by_zero_without_an_error(device):
    if device == "cpu":
        pytest.skip("eager raises on a CPU")

    def masked(a, b):
        quotients = a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc")
        return [torch.where(b != 0, each, 0) for each in quotients]

    values = torch.arange(-20, 20, device=device)
    check(masked, values[:, None], values, exact=True)


def test_floor_division_floors_the_exact_quotient(device):
    values = torch.arange(-40, 40, dtype=torch.float64, device=device)[:, None]
    widths = torch.tensor([0.1, -0.05, 0.4, 3.0, 0.0], dtype=torch.float64, device=device)
    check(lambda a, b: (a // b, a % b), values, widths, exact=True)


def test_types_promote_as_in_eager(randn):
    def mixed(half, whole, flag, single):
        return (
            half + whole,
            whole * 0.5,
            flag + flag,
            flag * 3,
            half * single,
            whole > 2.5,
            half < 0.1,
        )

    types = (torch.float16, torch.int32, torch.bool)
    check(mixed, *(randn(33, dtype=dtype) for dtype in types), randn(dtype=torch.float64))


def test_comparisons_see_the_rounding_of_16_bit_intermediates(randn):
    x = randn(500, dtype=torch.bfloat16)
    check(lambda x: (x * 1.001 == x, (x * 77).floor(), (x * 1.003).float()), x, exact=True)


def test_a_16_bit_quotient_is_rounded_before_it_is_truncated(randn):
    a, b = randn(500, dtype=torch.bfloat16) * 50, randn(500, dtype=torch.bfloat16)
    check(lambda a, b: a.div(b, rounding_mode="trunc"), a, b, exact=True)


def test_the_gradient_of_hardswish_keeps_nan(device):
    if device != "cpu":
        pytest.skip("eager drops it on a GPU")
    check(lambda x: F.hardswish(x), torch.full([64], torch.nan, requires_grad=True))


def test_activations_and_their_gradients(randn):
    functions = [F.gelu, F.silu, F.mish, F.elu, F.selu, F.celu, F.softplus, F.hardswish, F.glu]
    functions += [F.hardsigmoid, F.leaky_relu, F.relu6, F.logsigmoid, torch.tanh, torch.sigmoid]

    def activate(x):
        return [function(x * 3) for function in functions], F.gelu(x, approximate="tanh")

    check(activate, randn(7, 38, grad=True), atol=3e-5, rtol=1e-5)


def test_ops_on_lists_of_tensors(randn):
    def update(weights, gradients):
        torch._foreach_mul_(weights, 0.9)
        torch._foreach_addcdiv_(weights, gradients, torch._foreach_exp(gradients), [0.1, 0.2])
        torch._foreach_lerp_(gradients, weights, 0.25)
        return torch._foreach_norm(weights)

    check(update, [randn(5, 7), randn(40)], [randn(5, 7), randn(40)])


def test_a_seed_gives_eagers_random_numbers(randn):
    def noisy(x):
        return F.dropout(x.t() * 2, 0.3) + torch.rand_like(x.t()) + F.dropout(x, 0.5).t()

    check(noisy, randn(9, 40, grad=True), library=("rand_like", "native_dropout"))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_byte_is_widened_through_16_bits_as_in_eager(device, dtype):
    def widened(x):
        return x.half().float() * 3, x.bfloat16().float() * 3

    check(widened, torch.arange(256, device=device).to(torch.uint8).view(dtype), exact=True)
