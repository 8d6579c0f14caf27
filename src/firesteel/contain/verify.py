"""Checking a compiled graph against eager mode, without leaving a trace."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from firesteel.capture.modes import Modes
from firesteel.capture.nodes import GraphFunction, example_of
from firesteel.contain.rounding import disagreement
from firesteel.contain.snapshot import copies_of, like_in_autograd, without_trace

Observation = dict[str, Any]  # by a name for people: "output 0", "the gradient of input 2"

_JITTERED_RUNS = 4
_LEAST_JITTER = 4 * torch.finfo(torch.float32).eps


class WrongResult(Exception):
    """Compiled code disagrees with eager mode by more than rounding explains."""


class Verifier:
    """Holds what `eager` gives for these inputs. Raises whatever `eager` raises."""

    def __init__(
        self,
        eager: GraphFunction,
        inputs: Sequence[Any],
        epsilon: float = 0.0,
        unspecified: Collection[int] = (),
    ) -> None:
        """`epsilon` is from `coarsest_epsilon`. The outputs in `unspecified` may hold anything."""
        self._eager, self._inputs, self._epsilon = eager, inputs, epsilon
        self._ignored = {f"output {index}" for index in unspecified}
        self._modes = Modes.current()
        self._expected = self.observe(eager)

    def check(self, compiled: GraphFunction) -> None:
        """Raise `WrongResult` unless `compiled` is about as close to the truth as eager is."""
        observed = self.observe(compiled)
        for name, expected in self._expected.items():
            if name in self._ignored:
                continue
            problem = disagreement(
                observed.get(name),
                expected,
                exact=lambda name=name: self._exact.get(name),  # type: ignore[misc]
                jittered=lambda name=name: [run.get(name) for run in self._jittered],  # type: ignore[misc]
                may_jump=name.startswith("the gradient"),
                epsilon=self._epsilon,
            )
            if problem:
                raise WrongResult(f"{name} {problem}")

    def observe(self, function: GraphFunction, copies: list[Any] | None = None) -> Observation:
        """Run forward and backward on copies of the inputs."""
        leaves = copies_of(self._inputs) if copies is None else copies
        with self._modes.entered(), without_trace(self._inputs):
            arguments = like_in_autograd(leaves, self._inputs)
            outputs = function(*arguments)
            observed = {f"output {index}": value for index, value in enumerate(outputs)}
            observed |= {f"input {index} afterwards": v for index, v in enumerate(arguments)}
            return observed | _gradients(outputs, leaves)

    @cached_property
    def _exact(self) -> Observation:
        try:
            with _InFloat64():
                return self.observe(self._eager, copies_of(self._inputs, torch.float64))
        except Exception:  # Not every op has a float64 kernel. Eager alone is then the judge.
            return {}

    @cached_property
    def _jittered(self) -> list[Observation]:
        """Eager's results when the inputs are off by a few roundings: what honest error can do."""
        generator = torch.Generator().manual_seed(0)
        runs = []
        for _ in range(_JITTERED_RUNS):
            copies = copies_of(self._inputs)
            try:
                for copy in filter(_is_ordinary_float, copies):
                    noise = torch.randn(copy.shape, generator=generator, device="cpu")
                    size = max(torch.finfo(copy.dtype).eps / 2, self._epsilon / 2, _LEAST_JITTER)
                    step = noise.to(copy.device) * size
                    if 0 not in copy.stride():
                        copy.add_(copy * step)
                runs.append(self.observe(self._eager, copies))
            except Exception:  # The inputs have left the function's domain.
                continue
        return runs


def coarsest_epsilon(module: GraphModule) -> float:
    """Under autocast, a float32 result is no more precise than the 16-bit values behind it."""
    values = tree_leaves([example_of(node) for node in module.graph.nodes])
    return max((torch.finfo(v.dtype).eps for v in values if _is_ordinary_float(v)), default=0.0)


def _is_ordinary_float(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point() and value.element_size() > 1


def _gradients(outputs: Sequence[Any], leaves: Sequence[Any]) -> Observation:
    def differentiable(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.requires_grad

    ends = [value for value in outputs if differentiable(value) and value.grad_fn is not None]
    starts = {index: leaf for index, leaf in enumerate(leaves) if differentiable(leaf)}
    if not ends or not starts:
        return {}
    generator = torch.Generator().manual_seed(0)
    # Eighths are exact in every type, so the float64 run starts from the same numbers.
    seeds = [
        (torch.randint(1, 17, end.shape, generator=generator, device="cpu") / 8 - 0.9375).to(end)
        for end in ends
    ]
    found = torch.autograd.grad(ends, list(starts.values()), seeds, materialize_grads=True)
    return {f"the gradient of input {i}": value for i, value in zip(starts, found, strict=True)}


class _InFloat64(TorchDispatchMode):
    """Makes every float a float64, and marks uninitialised memory with NaN."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) and not _is_attention(op):
            # A wider draw would take other bits from the generator.
            narrow_args, narrow_kwargs = _converted((args, kwargs or {}), torch.float32)
            result = op(*narrow_args, **narrow_kwargs)
            if op._schema.is_mutable:
                return args[0].copy_(result)
            return _converted(result, torch.float64)
        args, kwargs = _converted((args, kwargs or {}), torch.float64)
        result = op(*args, **kwargs)
        if "empty" in op.__name__ and torch.is_tensor(result) and result.is_floating_point():
            result.fill_(torch.nan)
        return _converted(result, torch.float64)


def _is_attention(op: Any) -> bool:
    return "attention" in op.__name__


def _converted(tree: Any, floats: torch.dtype) -> Any:
    tree = tree_map_only(torch.dtype, lambda d: floats if d.is_floating_point else d, tree)
    return tree_map_only(torch.Tensor, lambda t: t.to(floats) if t.is_floating_point() else t, tree)
