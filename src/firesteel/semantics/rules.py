"""The table of what is left to eager mode on purpose. Each firing goes into the report."""

from collections.abc import Callable, Iterable
from enum import Enum

from torch.fx import Node

from firesteel.ir.origin import Origin
from firesteel.reporting.journal import Journal
from firesteel.reporting.records import EagerByDesign
from firesteel.semantics import graph_cuts as cuts
from firesteel.semantics import mistraced_ops as ops

# What a rule does. One with a `find` looks for its ops in each of Dynamo's graphs. A break goes
# through `break_graph` in `graph_breaks.py`, and the others fire in `contain/`.
EAGER_OPS, CUT, BREAK, EAGER_GRAPH, PYTHON = "ops", "cut", "break", "graph", "frame"

Find = Callable[[ops.Ops, ops.Inputs], Iterable[Node]]


class EagerRule(Enum):
    OVERLAPPING_INPUTS = EAGER_OPS, "An input that is written to overlaps another", ops.overlapped
    TWO_HISTORIES = EAGER_OPS, "Tracing loses this write's gradient", ops.two_histories
    SPREAD_WRITE = EAGER_OPS, "A write through unfold or expand is mistraced", ops.on_spread_writes
    RANDOM_FILL = EAGER_OPS, "A random fill follows its tensor's strides", ops.random_fills
    UNUSED_DRAW = EAGER_OPS, "An unused random draw must move the generator", ops.unused_draws
    BYTE_RESIZE = EAGER_OPS, "Eager mode resizes bytes in fixed point", ops.byte_resizes
    FRACTIONAL_RESIZE = EAGER_OPS, "Eager mode may ignore this factor", ops.fractional_resizes
    GAPPED_SCATTER = EAGER_OPS, "Eager mode keeps the gaps of this tensor", ops.gapped_scatters
    MARGIN_LOSS = EAGER_OPS, "Traced, this loss makes NaN of an infinity", ops.margin_losses
    OVERRIDDEN_KERNEL = EAGER_OPS, "Tracing passes by the program's own kernel", ops.overridden
    RETURNED_VIEW = EAGER_OPS, "With symbolic sizes, a view of a written input is mistraced"
    RESULT_IN_USE = CUT, "A result's hooks must see the gradient of its use", cuts.uses_of_results
    CUSTOM_WRITE = CUT, "A custom op must get a changed input's own memory", cuts.custom_writes
    GRADIENT_BUCKET = CUT, "DDP sends a bucket while the next is computed", cuts.starts_of_buckets
    TRANSFORMED_FUNCTION = BREAK, "Under a transform, an autograd.Function needs its own rules"
    UNUSED_GRADIENTS = BREAK, "An autograd.Function asks to see None for unused results"
    HANDLED_OP = BREAK, "An op that can fail is in a try block, whose handler must see that"
    PADDED_ENCODER = BREAK, "In eager inference, nn.TransformerEncoder skips the padding"
    NUMPY_SCALAR = BREAK, "A NumPy scalar beside a tensor must count as a number"
    PYTHON_RANDOM = BREAK, "Python must draw its own random numbers"
    GLOBAL_SETTING = BREAK, "A setting of torch must change between the ops around it, and stay"
    LEGACY_CONSTRUCTOR = BREAK, "Traced, this constructor does not convert arrays and tensors"
    RESIZED_OUT = BREAK, "Traced, this function does not resize its out= argument"
    CONTAINER_METHOD = BREAK, "Traced, this operation on a container does something else"
    COPIED_OBJECT = BREAK, "Traced, the copy of this object lacks a part of it"
    CLASS_ATTRIBUTE = BREAK, "Instances and subclasses must see a class's new attribute"
    FUNCTION_ATTRIBUTE = BREAK, "Traced, an inner function does not have this attribute"
    ESCAPING_GENERATOR = BREAK, "A generator that outlives the graph must not be run ahead"
    FUNCTORCH = EAGER_GRAPH, "Under torch.func, inputs have no memory to compute on"
    FORWARD_AD = EAGER_GRAPH, "A compiled graph computes no forward-mode gradients"
    LATE_OVERLAP = EAGER_GRAPH, "An input that is written to has come to overlap another"
    NO_MEMORY = PYTHON, "Memory ran out, so the call was made again for its handler to see that"
    OTHER_SHARING = PYTHON, "The function has begun or ceased to share a nonlocal with another"
    SHARED_LIMIT = PYTHON, "Every nn.Sequential counts towards one recompile limit"
    FREQUENT_ERRORS = PYTHON, "The function keeps raising an error of its own while it is traced"

    def __init__(self, action: str, reason: str, find: Find | None = None) -> None:
        self.action, self.reason, self.find = action, reason, find

    def fire(self, journal: Journal, *origins: Origin) -> None:
        for at in origins:
            event = EagerByDesign(at.file, at.line, self.reason, self.name.lower(), at.op)
            journal.record(event, key=event)
