"""Views are index maps: the same buffer, with the sizes and strides that tracing found."""

from typing import Any

from firesteel.ir.algebra import at_most, is_nonnegative
from firesteel.ir.index import hint, product
from firesteel.ir.memory import View
from firesteel.ir.program import leaves
from firesteel.lowering.graph import Layout, Node

# These return views although their schemas do not say so.
_UNDECLARED = frozenset(["_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"])


def returns_a_view(function: Any, op: str) -> bool:
    return bool(op) and (function.is_view or op.partition(".")[0] in _UNDECLARED)


def is_view(node: Node) -> bool:
    if not returns_a_view(node.function, node.op) or node.sets_symbols or node.has_effects:
        return False
    base = getattr(node.args[0], "meta", None)  # `_conj` may be given a plain number
    return isinstance(base, Layout) and all(
        isinstance(part, Layout) and part.dtype is base.dtype for part in leaves(node.meta)
    )


def lower_view(node: Node, base: View, base_is_input: bool) -> Any:
    """The view, a tuple of them, or None where only ATen can tell what it covers."""

    def part(layout: Layout) -> View:
        offset = base.offset + layout.offset - node.args[0].meta.offset
        return View(base.buffer, layout.sizes, layout.strides, offset)

    if isinstance(node.meta, tuple):
        return tuple(map(part, node.meta))
    assert isinstance(node.meta, Layout)
    view = part(node.meta)
    if node.family != "as_strided":
        return view
    # An explicit offset counts from the start of the storage, and an input may lie anywhere in it.
    is_anchored = not base_is_input or (len(node.args) < 4 and not node.kwargs)
    return view if is_anchored and _stays_within_buffer(view) else None


def _stays_within_buffer(view: View) -> bool:
    whole = view.buffer.whole
    if whole.end != product(whole.sizes) or hint(product(whole.sizes)) == 0:
        return False
    return is_nonnegative(view.offset) and at_most(view.end, whole.end)
