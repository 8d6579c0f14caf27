"""Decides which matrix products and convolutions the CPU computes itself.

Its first factor is streamed from memory as it lies, and its second is packed a panel at a time, so
nothing packed outlives a call and nothing goes stale.
"""

from collections.abc import Sequence

from firesteel.ir.device import Device
from firesteel.ir.dtypes import DType
from firesteel.ir.kinds import contraction
from firesteel.ir.kinds.contraction import PanelContraction
from firesteel.ir.memory import View
from firesteel.ir.scalar import Expr, cast, reduce
from firesteel.lowering.builder import Unsupported
from firesteel.lowering.space import Site, Space

# Below this many multiplications, a kernel's build time is never won back.
FEWEST_PRODUCTS = 1 << 22
ROWS_FOR_A_THREAD, COLUMNS_FOR_A_THREAD = 96, 64
FEWEST_LANES = 8


def is_ours(device: Device, dtype: DType) -> bool:
    """Whether this chip's library has no special unit for the type, which we could not match."""
    if device.kind != "cpu" or device.lanes < FEWEST_LANES:
        return False
    if dtype in (DType.bfloat16, DType.float16):
        return DType.bfloat16 not in device.matrix_units
    return dtype is DType.float32


def pays(site: Site, rows: int, columns: int, depth: int, is_faster: bool) -> bool:
    """`is_faster` is the rule's estimate, for a product that gives every thread work."""
    if site.is_generated is not None:
        return site.is_generated
    pieces = -(-rows // ROWS_FOR_A_THREAD) * -(-columns // COLUMNS_FOR_A_THREAD)
    is_large = rows * columns * depth >= FEWEST_PRODUCTS
    return is_faster and is_large and pieces >= site.device.threads


def as_float32(site: Site, x: View) -> View:
    if x.dtype is DType.float32:
        return x
    copy = site.temporary(DType.float32, x.sizes).whole
    space = site.space(x.sizes)
    site.store(copy, space.result(space.stored(x, DType.float32)))
    return copy


def dot(
    space: Space,
    streamed: Expr,
    packed: Expr,
    dims: Sequence[int],
    order: Sequence[int] | None = None,
) -> Expr:
    """The sum of products over `dims`, in a buffer whose dimensions lie in `order`."""
    rest, inner = space.without(dims), space.axes(dims)
    if streamed.op != "load" or packed.op == "const" or not inner:
        raise Unsupported
    packed = cast(packed, DType.float32)
    if len(packed.axes.difference(inner)) != 1:  # It has but one column.
        return rest.stage(reduce("sum", streamed * packed), inner, order)
    return rest.stage(contraction.dot(streamed, packed), inner, order, PanelContraction)
