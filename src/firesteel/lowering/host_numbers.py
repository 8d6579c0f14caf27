"""A Python number as a kernel's argument. An integer may be too large for its op at any call."""

from firesteel.ir.dtypes import DType
from firesteel.ir.memory import Handle
from firesteel.ir.scalar import Expr, argument
from firesteel.lowering.space import Site

# These raise for an integer that their result cannot hold. Arithmetic wraps it.
_REFUSE_OVERFLOW = frozenset(
    "full full_like new_full fill scalar_tensor masked_fill constant_pad_nd clamp clamp_min "
    "clamp_max hardtanh".split()
)


def host_number(site: Site, number: Handle, dtype: DType) -> Expr:
    result = next(out.dtype for out in site.outs if out is not None)
    if dtype is not DType.int64:
        return argument(number, dtype)
    if result.is_float:  # as in eager, it need not fit 63 bits
        return argument(site.builder.host(f"{number}_float", "float({0})", number), DType.float64)
    if result.is_integer and result.size < 8 and site.node.family in _REFUSE_OVERFLOW:
        fits = f"{int(result.lowest)} <= {{0}} <= {int(result.highest)}"
        by_aten = f"torch.full((2,), {{0}}, dtype=torch.{result})[0].item()"
        number = site.builder.host(f"{number}_checked", f"{{0}} if {fits} else {by_aten}", number)
    return argument(number, dtype)
