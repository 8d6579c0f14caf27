"""What AOTAutograd puts around compiled graphs, taken from one run and rebuilt without tracing.

The wrappers make the autograd function, write mutations back and rebuild aliases. Torch can rebuild
them from a record, for Inductor's cache. But it makes that record only to write it into Inductor's
folder, and prints every graph for it. So we watch for the record's parts as they go by.
"""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._functorch import aot_autograd

from firesteel.cache.uncacheable import Uncacheable
from firesteel.capture.aot import boxed
from firesteel.compat.patching import Original
from firesteel.targets.target import Run

# A field of the record that is neither here nor set below is from a torch that we do not know.
_UNUSED_FIELDS = (
    *("aot_joint_graph_str", "aot_forward_graph_str", "aot_backward_graph_str", "min_cut_info_str"),
    *("forward_time_taken_ns", "backward_time_taken_ns", "guards_expr"),
)


def note_arguments(seen: dict[str, Any], original: Original, *args: Any, **kwargs: Any) -> Any:
    """Fills `seen` for `Wrappers.of`."""
    seen.clear()  # of nested runs, the outermost ends last
    seen.update(inspect.signature(original).bind(*args, **kwargs).arguments)
    return original(*args, **kwargs)


def aot_config(held_count: int) -> Any:
    return aot_autograd.AOTConfig(
        fw_compiler=None,
        bw_compiler=None,
        partition_fn=None,
        decompositions={},
        num_params_buffers=held_count,
        aot_id=next(aot_autograd.AOT_COUNTER),
        keep_inference_input_mutations=True,
        enable_log=False,
    )


@dataclass
class _Part:
    """Stands in the record where one of Inductor's graphs would."""

    run: Run
    num_symints_saved_for_bw_: int
    backward_state_indices: Sequence[int] = ()

    def load(self, _inputs: object) -> Run:
        return self.run

    def post_compile(self, run: Run, options: dict[str, Any]) -> Run:
        return boxed(run, "backward" if options["is_backward"] else "forward")


@dataclass(frozen=True)
class Wrappers:
    metadata: Any
    dispatch: list[Any]
    subclasses: Any  # how they are taken apart and rebuilt, if there are any
    detached_inputs: list[int]
    saved_count: int | None
    saved_size_count: int
    backward_module: Any  # compiled autograd traces it

    @classmethod
    def of(cls, seen: dict[str, Any]) -> "Wrappers":
        if not seen:
            raise Uncacheable("AOTAutograd's wrappers were not seen")
        metadata, dispatch = seen["fw_metadata"], seen["wrappers"]
        subclasses = seen["maybe_subclass_meta"]
        if metadata.tokens:
            raise Uncacheable("the graph has side effects")
        if any(getattr(wrapper, "needs_post_compile", True) for wrapper in dispatch):
            raise Uncacheable("inputs that are written to share memory")
        if "bw_module" not in seen:
            return cls(metadata, dispatch, subclasses, [], None, 0, None)
        return cls(
            metadata,
            dispatch,
            subclasses,
            seen["_indices_of_inps_to_detach"],
            seen["num_fw_outs_saved_for_bw"],
            seen["num_symints_saved_for_bw"],
            seen["bw_module"],
        )

    def storable(self) -> "Wrappers":
        from torch._functorch._aot_autograd.aot_autograd_result import serialize_graph_module

        if (module := self.backward_module) is None:
            return self
        # That function empties these, and recovery from a later fault needs them.
        metas = {each: each.meta for each in (module, *module.graph.nodes)}
        try:
            return dataclasses.replace(self, backward_module=serialize_graph_module(module))
        finally:
            for each, meta in metas.items():
                each.meta = meta

    def are_needless(self, inputs: Sequence[Any]) -> bool:
        """Whether the graph could be called bare, which saves a small one a fifth of its call."""
        metadata = self.metadata
        tracks = torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in inputs)
        return (
            self.backward_module is None
            and self.subclasses is None
            and len(inputs) == len(metadata.input_info)
            and not (tracks or torch._C._is_any_autocast_enabled())
            and all(each.mutation_type.name == "NOT_MUTATED" for each in metadata.input_info)
            and all(each.output_type.name == "non_alias" for each in metadata.output_info)
            and not (metadata.dynamic_outputs or metadata.is_rng_op_functionalized)
            and metadata.grad_enabled_mutation is None
        )

    def around(
        self, held: Sequence[Any], is_bare: bool, forward: Run, backward: Run | None = None
    ) -> Callable[..., Any]:
        """What `compile_with_autograd` would have returned. `is_bare` is from `are_needless`."""
        if is_bare:
            return torch.compiler.disable(lambda *arguments: forward([*arguments]))
        from torch._functorch._aot_autograd.aot_autograd_result import AOTAutogradResult

        # Torch refuses `retain_graph` where a backward graph may overwrite what was saved for it.
        self.metadata.bw_donated_idxs = []
        config = aot_config(len(held))
        values = {
            **dict.fromkeys(_UNUSED_FIELDS),
            "compiled_fw": _Part(forward, self.saved_size_count),
            "compiled_bw": backward and _Part(backward, self.saved_size_count),
            "runtime_metadata": self.metadata,
            "dispatch_wrappers": self.dispatch,
            "maybe_subclass_meta": self.subclasses,
            "num_fw_outs_saved_for_bw": self.saved_count,
            "indices_of_inps_to_detach": self.detached_inputs,
            "sanitized_aot_config": config,
            "serialized_bw_module": self.backward_module,
        }
        names = [field.name for field in dataclasses.fields(AOTAutogradResult)]
        record = AOTAutogradResult(**{name: values[name] for name in names})
        wrapped = record.wrap_post_compile([], config, {})

        def run(*inputs: Any) -> Any:
            return wrapped([*held, *inputs])

        return torch.compiler.disable(run)
