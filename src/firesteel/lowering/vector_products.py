"""Decides which products of a few rows a GPU computes itself. Reading the weight takes all their
time, so it is read once, in the type that it is stored in."""

from firesteel.ir.dtypes import DType
from firesteel.ir.index import axis
from firesteel.ir.kinds.contraction import VectorContraction, dot
from firesteel.ir.memory import View
from firesteel.ir.program import Store
from firesteel.ir.scalar import Expr, load
from firesteel.lowering.space import Site

MOST_ROWS = 16
MOST_ROWS_BEFORE_THE_LIBRARY = 8  # for a weight that it can take as it lies
SMALLEST_WEIGHT = 1 << 14  # elements
DEPTH_STEP = 4  # a thread's share of one matrix instruction
TYPES = (DType.bfloat16, DType.float16, DType.float32)


def takes(site: Site, a: View, b: View, is_computed: bool) -> bool:
    if site.device.kind != "cuda" or a.rank != 2 or a.dtype not in TYPES or b.dtype is not a.dtype:
        return False
    rows, (depth, columns) = a.sizes[0], b.sizes
    if not (isinstance(rows, int) and isinstance(depth, int) and isinstance(columns, int)):
        return False
    if depth % DEPTH_STEP or columns == 1 or depth * columns < SMALLEST_WEIGHT:
        return False
    if is_computed:
        return 0 < rows <= MOST_ROWS
    return a.dtype.is_narrow and b.strides[0] == 1 and 0 < rows <= MOST_ROWS_BEFORE_THE_LIBRARY


def lower(site: Site, a: View, b: View) -> Expr:
    """Over the output's space, in float32."""
    (rows, depth), columns = a.sizes, b.sizes[1]
    outer, inner = (axis(0, rows), axis(1, columns)), axis(2, depth)
    row, column = site.space().at
    total = dot(site.load(a, [row, inner.index]), site.load(b, [inner.index, column]))
    result = site.temporary(total.dtype, (rows, columns))
    index = result.whole.address([row, column])
    store = Store(result, index, total)
    site.builder.write(store, outer, [inner], site.node.origin, VectorContraction)
    return load(result, index)
