"""A kernel as an LLVM module: an entry point, and the task that it hands to ATen's threads.

The entry point takes the packed arguments and returns 0, or a status that names a failed check.
"""

from firesteel.ir.algebra import ceil_divide
from firesteel.ir.index import Poly, points_in, product
from firesteel.ir.kinds.attention import Attention
from firesteel.ir.kinds.contraction import PanelContraction
from firesteel.ir.kinds.scan import Scan
from firesteel.ir.kinds.scatter import Scatter
from firesteel.ir.memory import Buffer
from firesteel.ir.program import Kernel
from firesteel.ir.scalar import CheckError
from firesteel.targets.cpu.attention import Tiles
from firesteel.targets.cpu.builder import SCALAR, Function, Module, Value
from firesteel.targets.cpu.loops import Ranges
from firesteel.targets.cpu.plan import native_lanes
from firesteel.targets.cpu.point import Invocation, Point
from firesteel.targets.cpu.pointwise import Pointwise
from firesteel.targets.cpu.product import Product
from firesteel.targets.cpu.reduction import Reduction
from firesteel.targets.cpu.turns import Turns
from firesteel.targets.target import argument_format

Loops = Pointwise | Reduction | Product | Tiles | Turns
_ELEMENTS = {"Q": "ptr", "d": "double", "q": "i64"}
_NO_MEMORY = CheckError("MemoryError", "a kernel could not get {value} bytes of scratch memory")


def emit_kernel(
    kernel: Kernel, name: str, features: frozenset[str], threads: int
) -> tuple[Module, list[CheckError]]:
    """The kernel runs on any number of threads with the same result, and best on `threads`."""
    loops, module = _loops_of(kernel, native_lanes(features), threads), Module(features)
    entry = module.define(name, "i64", ["ptr"], exported=True)
    task = module.define("task", "void", ["i64", "i64", "ptr"])
    _emit_entry(entry, kernel, loops)
    failures = _emit_task(task, kernel, loops)
    return module, failures


def _loops_of(kernel: Kernel, lanes: int, threads: int) -> Loops:
    match kernel:
        case PanelContraction():
            return Product(kernel, lanes, threads)
        case Attention():
            return Tiles(kernel, lanes, threads)
        case Scan() | Scatter():
            return Turns(kernel, lanes)
    return (Reduction if kernel.inner else Pointwise)(kernel, lanes)


def _unpack(kernel: Kernel, arguments: Value, status: Value | None = None) -> Point:
    function = arguments.function
    values = [
        function.load(function.offset(arguments, "i64", position), _ELEMENTS[kind])
        for position, kind in enumerate(argument_format(kernel))
    ]
    parameters = dict(zip(kernel.parameters, values, strict=False))
    symbols = dict(zip(kernel.symbols, values[len(parameters) :], strict=True))
    return Point(Invocation(function, parameters, status), symbols)


def _emit_entry(function: Function, kernel: Kernel, loops: Loops) -> None:
    (arguments,), sharing = function.parameters, loops.sharing
    point, context = _unpack(kernel, arguments), function.array("i64", 2)
    function.store(context, point.index(0))
    function.store(function.offset(context, "i64", 1), arguments)
    count = product(ceil_divide(axis.extent, block) for axis, block in sharing.blocks.items())
    start, stop = point.index(0), point.index(count)
    with function.when(point.index(points_in(kernel.outer)) > 0):
        if isinstance(count, Poly) or count > sharing.grain:
            task, grain = Value(function, "@task", "ptr"), point.index(sharing.grain)
            function.call("torch_parallel_for", "i32", SCALAR, start, stop, grain, task, context)
        else:
            function.call("task", "void", SCALAR, start, stop, context)
    function.do(f"ret {function.load(context, 'i64')}")


def _emit_task(function: Function, kernel: Kernel, loops: Loops) -> list[CheckError]:
    start, stop, context = function.parameters
    point = _unpack(kernel, function.load(function.offset(context, "i64", 1), "ptr"), context)
    allocations = [_allocate(point, buffer) for buffer in loops.scratch]
    has_memory = function.constant(True, "i1")
    for allocation in allocations:
        has_memory &= allocation.cast("ptrtoint", "i64").ne(0)
    with function.when(has_memory):
        if isinstance(loops, Product | Tiles):
            loops.prepare(point)
        with function.loop(start, stop) as item:
            loops.emit(point, _ranges(point, loops, item))
    for allocation in allocations:
        function.call("free", "void", SCALAR, allocation)
    function.do("ret void")
    return point.invocation.failures


def _allocate(point: Point, buffer: Buffer) -> Value:
    function, size = (
        point.invocation.function,
        point.index(buffer.sizes[0] * buffer.dtype.size + 64),
    )
    allocation = function.call("malloc", "ptr", SCALAR, size)
    address = allocation.cast("ptrtoint", "i64")
    with function.when(address.eq(0), rarely=True):
        point.invocation.fail(_NO_MEMORY, size)
    point.invocation.parameters[buffer] = function.offset(allocation, "i8", -address & 63)
    return allocation


def _ranges(point: Point, loops: Loops, item: Value) -> Ranges:
    function, blocks = point.invocation.function, list(loops.sharing.blocks.items())
    ranges: Ranges = {}
    for axis, block in reversed(blocks):
        position = item
        if axis is not blocks[0][0]:
            count = point.index(ceil_divide(axis.extent, block))
            position, item = (function.binary(op, item, count) for op in ("urem", "udiv"))
        start = position * block
        stop = function.intrinsic("smin", start + block, point.index(axis.extent))
        ranges[axis] = (start, stop if block > 1 else None)
    return ranges
