"""All that tracing reads or runs of a custom op. Its real kernels are called by name, later."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._decomp import global_decomposition_table
from torch._library.custom_ops import OPDEFS
from torch._library.simple_registry import singleton
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_impls import op_implementations_dict
from torch.fx import GraphModule

from firesteel.cache.libraries import binary_digest
from firesteel.cache.python_kernels import python_kernel
from firesteel.cache.uncacheable import Uncacheable
from firesteel.capture.effects import namespace_of
from firesteel.lowering.graph import CONTROL_FLOW

# A row of the dispatcher's dump of one op: the key, the file that registered it, and its kind.
_KERNEL = re.compile(r"^(\w+)(?:\[alias\])?: (?:registered at )?(.*?)(?::\d+)? :: (.*)", re.M)
_DEVICE_KEY = re.compile(r"(?!Auto)\w*(CPU|CUDA|HIP|XPU|MPS|XLA|HPU|MTIA|PrivateUse\d)")
_CPP = (".cpp", ".cc", ".cxx", ".cu", ".cuh", ".h", ".hpp", ".hip", ".mm")
# Others, such as a call of a Triton kernel, point into tables that live as long as the process.
_SELF_CONTAINED = (
    *("auto_functionalized", "auto_functionalized_v2"),
    *("run_and_save_rng_state", "run_with_rng_state", "graphsafe_run_with_rng_state"),
    *("flex_attention", "flex_attention_backward", *CONTROL_FLOW),
)


def custom_name(target: Any) -> str | None:
    """As in `mylib::scale`, for all the op's overloads."""
    if namespace_of(target) in (None, "aten", "prims"):
        return None
    return getattr(target, "overloadpacket", target)._qualified_op_name


def custom_ops_in(graphs: Iterable[GraphModule]) -> frozenset[str]:
    """Of ATen graphs, where a higher-order op takes the op that it calls as an argument."""
    found: set[str | None] = set()
    for node in (node for graph in graphs for node in graph.graph.nodes):
        if (
            isinstance(node.target, HigherOrderOperator)
            and node.target.name() not in _SELF_CONTAINED
        ):
            raise Uncacheable(f"tracing left a call of {node.target.name()}")
        found.update(map(custom_name, (node.target, *node.args[:2])))
    return frozenset(filter(None, found))


def find_op(name: str) -> OpOverloadPacket | None:
    namespace, _, short = name.partition("::")
    is_defined = torch._C._jit_get_schemas_for_operator(name)
    return getattr(getattr(torch.ops, namespace), short) if is_defined else None


def traced_parts(packet: OpOverloadPacket) -> list[Any]:
    """Texts and functions, for a fingerprint."""
    return [list(_parts(getattr(packet, name))) for name in sorted(packet.overloads())]


def dispatch_rules(kind: type) -> list[Any]:
    """What `register_torch_dispatch` has put in the place of a class's own rule, for any op."""
    if not issubclass(kind, torch.Tensor):
        return []
    rules = {name: each.torch_dispatch_rules.find(kind) for name, each in singleton._data.items()}
    return sorted((name, rule) for name, rule in rules.items() if rule)


def _parts(op: OpOverload) -> Iterator[Any]:
    yield str(op._schema), sorted(map(str, op.tags)), op in torch.fx.node._side_effectful_functions
    entry = singleton.find(op.name())
    fake = entry.fake_impl.kernel
    yield fake and _unchecked(fake.func), entry.torch_dispatch_rules._data
    yield str(entry.effect.effect)
    yield {key.name: kernel for key, kernel in op.py_kernels.items()}, op.python_key_table
    tables = (*global_decomposition_table.values(), op_implementations_dict)
    yield [table.get(op) for table in tables], list(op.functorch_table.values())
    if held := OPDEFS.get(op.name()):
        yield held._abstract_fn, held._setup_context_fn, held._backward_fn
        yield held._torch_dispatch_fns, held._vmap_fn
    if not torch._C._dispatch_has_kernel(op.name()):
        raise Uncacheable(f"{op} is known only to TorchScript")
    rows = sorted(_KERNEL.findall(torch._C._dispatch_dump(op.name())))
    has_meta = any(key == "Meta" for key, _, _ in rows)
    for key, file, kind in rows:
        is_shadowed = fake if key == "Meta" else has_meta and key.startswith("CompositeExplicit")
        is_run = not (is_shadowed or _DEVICE_KEY.fullmatch(key) or "fallthrough" in kind)
        yield key, _kernel(op, key, file) if is_run else None


def _kernel(op: OpOverload, key: str, file: str) -> Any:
    if file.endswith(_CPP):
        return "torch" if file.startswith(_torch_sources()) else binary_digest(file)
    prefix = op.name().replace("::", "/") + "/"
    spellings = (key, "") if key == "CompositeImplicitAutograd" else (key,)
    if any(prefix + each in torch.library._impls for each in spellings):
        return python_kernel(op, key)
    if key == "ADInplaceOrView" and op.name() in OPDEFS:
        return "torch"
    raise Uncacheable(f"the {key} kernel of {op} is from an unknown place")


def _unchecked(fake: Any) -> Any:
    """Without torch's check of a first call, whose closure says whether that has been."""
    code = getattr(fake, "__code__", None)
    if code and "checked" in code.co_freevars and fake.__globals__ is vars(torch.library):
        return fake.__closure__[code.co_freevars.index("func")].cell_contents
    return fake


@functools.cache
def _torch_sources() -> tuple[str, ...]:
    """Their folders, on the machine that built torch."""
    dump = torch._C._dispatch_dump("aten::add.Tensor")
    found = re.search(r"registered at (.*)build([/\\])aten", dump)
    return tuple(found[1] + name + found[2] for name in ("aten", "build", "torch")) if found else ()
