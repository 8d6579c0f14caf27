"""Reads an fx graph of ATen ops into the plain graph that lowering takes."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from firesteel.capture.effects import effects_of
from firesteel.capture.nodes import origin_of
from firesteel.capture.sizes import SizeReader, solve
from firesteel.compat.private import schema_of, storage_address
from firesteel.ir.dtypes import DType
from firesteel.ir.program import Source, leaves, map_leaves
from firesteel.lowering.graph import Foreign, Graph, Layout, Meta, Node, Number
from firesteel.lowering.views import returns_a_view
from firesteel.targets.choose import TARGETS

_NUMBER_TYPES = {
    torch.SymInt: DType.int64,
    torch.SymFloat: DType.float64,
    torch.SymBool: DType.bool,
}
_DTYPES = {getattr(torch, dtype.name): dtype for dtype in DType}


def read_graph(module: fx.GraphModule, role: str) -> Graph:
    return _Reader(module).read(role)


class _Reader:
    def __init__(self, module: fx.GraphModule) -> None:
        self.module, self.sizes = module, SizeReader()
        self.values: dict[fx.Node, Any] = {}
        self.nodes: list[Node] = []
        self.constants: dict[Node, Any] = {}
        self.symbols: dict[str, Node] = {}
        self.from_data: set[str] = set()  # the symbols that no input gives
        self.storages: dict[int, int] = {}

    def read(self, role: str) -> Graph:
        placeholders = self.module.graph.find_nodes(op="placeholder")
        inputs = tuple(self._input(placeholder) for placeholder in placeholders)
        # Numbers first: taking a size from one is cheaper than asking a tensor.
        for placeholder in sorted(placeholders, key=lambda p: torch.is_tensor(p.meta.get("val"))):
            self._bind_symbols(self.values[placeholder], placeholder.meta.get("val"))
        for placeholder in placeholders:
            self._use_as_index(placeholder)
        self._define_formulas()
        for node in self.module.graph.nodes:
            if node.op == "get_attr":
                self._constant(node)
            elif node.op in ("call_function", "call_method"):
                self._call(node)
            elif node.op == "call_module":
                raise ValueError(f"an ATen graph calls the module {node.target}")
        self._define_formulas()  # a result may be one that no op uses
        (results,) = self.module.graph.find_nodes(op="output")
        output = Node("output", None, args=tuple(self._translate(results.args[0]))).link()
        kinds = [type(kind).__name__ for kind in results.meta.get("desc", ())]
        saved = frozenset(i for i, kind in enumerate(kinds) if kind == "SavedForBackwardsAOTOutput")
        effects = effects_of(self.module)
        return Graph(inputs, self.constants, tuple(self.nodes), output, saved, role, effects)

    def _input(self, placeholder: fx.Node) -> Node:
        self.values[placeholder] = Node(placeholder.name, self._meta(placeholder.meta.get("val")))
        return self.values[placeholder]

    def _constant(self, node: fx.Node) -> None:
        value = operator.attrgetter(str(node.target))(self.module)
        self.values[node] = Node(node.name, self._meta(value) if torch.is_tensor(value) else None)
        self.constants[self.values[node]] = value

    def _call(self, source: fx.Node) -> None:
        value, function = source.meta.get("val"), source.target
        if isinstance(function, str):
            function = getattr(torch.Tensor, function)
        if source.all_input_nodes and returns_a_view(function, _aten_name(function)):
            self._follow_base(value, self.values[source.all_input_nodes[0]])
        node = Node(source.name, self._meta(value), function, op=_aten_name(function))
        self.values[source] = node
        is_size = node.family in ("sym_size", "sym_stride", "sym_numel")
        if (is_size or not node.op) and self._use_as_index(source, is_size):
            return
        node.args, node.kwargs = self._translate((source.args, dict(source.kwargs)))
        node.has_effects, node.schema = has_effects(function), schema_of(function)
        if isinstance(function, torch._ops.OperatorBase) or function is operator.getitem:
            node.origin = origin_of(source)
        self._define_formulas()
        self.nodes.append(node.link())
        known = len(self.symbols)
        self._bind_symbols(node, value)
        self.from_data.update(list(self.symbols)[known:])
        node.sets_symbols = len(self.symbols) > known
        self._define_formulas()

    def _follow_base(self, views: Any, base: Node) -> None:
        """A graph pass may have given a view another base than the one that it was traced with."""
        for view in leaves(views) if isinstance(base.meta, Layout) else ():
            if view.layout == torch.strided:
                self.storages[storage_address(view)] = base.meta.storage

    def _use_as_index(self, source: fx.Node, trusted: bool = False) -> bool:
        """Put an integer's formula in its place. One that comes from data keeps its real value,
        or the checks on it would be simplified into nothing."""
        value = source.meta.get("val")
        if not isinstance(value, torch.SymInt):
            return False
        names = {free.name for free in value.node._expr.free_symbols}
        current = {free.name for free in value.node.expr.free_symbols}
        if not current <= self.symbols.keys() or not (trusted or self.from_data.isdisjoint(names)):
            return False
        if not trusted and source.op != "placeholder" and any(name[0] == "u" for name in names):
            return False
        self.values[source] = self.sizes.size(value)
        return True

    def _translate(self, tree: Any) -> Any:
        return map_leaves(tree, lambda x: self.values[x] if isinstance(x, fx.Node) else x)

    def _meta(self, value: Any) -> Meta:
        if isinstance(value, torch.Tensor):
            return self._tensor_meta(value)
        if isinstance(value, list | tuple):
            return tuple(self._meta(item) for item in value)
        if isinstance(value, torch.SymInt):
            return Number(DType.int64, self.sizes.size(value))
        return Number(_NUMBER_TYPES[type(value)]) if type(value) in _NUMBER_TYPES else None

    def _tensor_meta(self, tensor: torch.Tensor) -> Layout | Foreign:
        if tensor.layout != torch.strided or tensor.is_nested or tensor._is_zerotensor():
            return Foreign(None)
        storage = self.storages.setdefault(storage_address(tensor), len(self.storages))
        dtype, device = _DTYPES.get(tensor.dtype), tensor.device
        if dtype is None or device.type not in TARGETS or tensor.is_neg():
            return Foreign(storage)
        sizes = tuple(map(self.sizes.size, tensor.shape))
        strides = tuple(map(self.sizes.stride, tensor.stride()))
        offset = self.sizes.stride(tensor.storage_offset())
        return Layout(dtype, str(device), sizes, strides, offset, storage)

    def _bind_symbols(self, node: Node, value: Any) -> None:
        for number, access in _numbers_in(value):
            solution = solve(number)
            if solution and solution[0] not in self.symbols:
                name, formula = solution
                self._define(name, Source(formula.format(x=access)), (node,))

    def _define_formulas(self) -> None:
        for formula in self.sizes.formulas:
            if formula.name not in self.symbols and self.symbols.keys() >= set(formula.variables):
                needed = tuple(self.symbols[name] for name in formula.variables)
                self._define(formula.name, Source(f"int({formula.source})"), needed)

    def _define(self, name: str, source: Source, args: tuple[Node, ...]) -> None:
        self.symbols[name] = Node(name, None, source, args).link()
        self.nodes.append(self.symbols[name])


def _numbers_in(value: Any) -> Iterator[tuple[Any, str]]:
    """Each number in a value, with the source that gets it when the value is `{0}`."""
    if not isinstance(value, torch.Tensor):
        yield value, "{0}"
    elif not value.is_nested:
        yield from ((size, f"{{0}}.size({dim})") for dim, size in enumerate(value.shape))
        if value.layout == torch.strided:
            yield from ((step, f"{{0}}.stride({dim})") for dim, step in enumerate(value.stride()))
            yield value.storage_offset(), "{0}.storage_offset()"


def _aten_name(function: Any) -> str:
    if isinstance(function, torch._ops.OpOverload) and function.namespace in ("aten", "prims"):
        return function.__name__ if function.namespace == "aten" else f"prims_{function.__name__}"
    return ""


def has_effects(function: Any) -> bool:
    if not _aten_name(function):
        return isinstance(function, torch._ops.OperatorBase) or function is torch._check
    schema = function._schema
    is_random = torch.Tag.nondeterministic_seeded in function.tags
    return is_random or schema.is_mutable or not schema.returns
