"""Runs a function, and compares all that a user could see with what eager mode gives."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import torch

from sweeps.memory import Guarded, copies
from sweeps.rounding import OtherRounding
from sweeps.routes import Function
from sweeps.surroundings import MODES, Surroundings

# The relative and absolute tolerances of `torch.testing.assert_close`.
_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}
_NARROW = (torch.float16, torch.bfloat16)
_OTHER_ROUNDINGS = 8
_MARGIN = 4  # times the most that another rounding moves an element


@dataclass(frozen=True)
class Observation:
    tensors: dict[str, torch.Tensor]  # "result 0", "input 0", "gradient 0" and so on
    results: int


def observe(
    function: Function,
    inputs: Sequence[torch.Tensor],
    around: Surroundings,
    guarded: Guarded | None = None,
) -> Observation:
    inputs, device = copies(inputs, guarded), inputs[0].device.type if inputs else "cpu"
    torch.default_generator.manual_seed(0)
    if any(tensor.is_cuda for tensor in inputs) or torch.cuda.is_initialized():
        torch.cuda.manual_seed(0)
    with MODES[around.forward](device):
        results = function(*inputs)
    tensors = {f"result {n}": tensor for n, tensor in enumerate(results)}
    tensors.update({f"input {n}": tensor for n, tensor in enumerate(inputs)})
    leaves = {n: tensor for n, tensor in enumerate(inputs) if tensor.requires_grad}
    ends = [tensor for tensor in results if tensor.requires_grad]
    if leaves and ends:
        ends, upstream = around.gradients(ends)
        with MODES[around.backward](device):
            found = torch.autograd.grad(ends, [*leaves.values()], upstream, materialize_grads=True)
        tensors.update({f"gradient {n}": each for n, each in zip(leaves, found, strict=True)})
    return Observation({name: tensor.detach() for name, tensor in tensors.items()}, len(results))


class Reference:
    """What eager mode makes of a function and its inputs."""

    def __init__(
        self, function: Function, inputs: Sequence[torch.Tensor], around: Surroundings | None = None
    ) -> None:
        self.function, self.inputs, self.around = function, inputs, around or Surroundings()
        self.eager = observe(function, inputs, self.around)

    def difference(self, compiled: Function, guarded: Guarded | None = None) -> str | None:
        """The first way in which a compiled function differs. It may also raise."""
        ours = observe(compiled, self.inputs, self.around, guarded).tensors
        eager = self.eager.tensors
        for name, want in eager.items():
            if name not in ours:
                return f"{name} is missing"
            if problem := _form(ours[name], want) or self._values(name, ours[name], want):
                return f"{name}: {problem}"
        if (sharing := _sharing(ours, eager)) != (expected := _sharing(eager, eager)):
            return f"these share memory: {sharing}, and in eager mode: {expected}"
        for name, want in eager.items():
            # Autograd lays a gradient out afresh as it accumulates it.
            if not name.startswith("gradient") and _strides(ours[name]) != _strides(want):
                return f"{name}: its strides are {ours[name].stride()}, not {want.stride()}"
        return None

    def _values(self, name: str, got: torch.Tensor, want: torch.Tensor) -> str | None:
        relative, absolute = _TOLERANCES.get(want.dtype.to_real(), (0, 0))
        got, want = _numbers(got), _numbers(want)
        error = _distance(got, want)
        allowed = absolute + relative * want.double().nan_to_num(0, 0, 0).abs()
        if (error > allowed).any():
            others = [_numbers(each.tensors[name]) for each in self._rounded_otherwise]
            for other in (other for other in others if other.shape == want.shape):
                allowed = torch.maximum(allowed, _MARGIN * _distance(other, want))
        if (wrong := error > allowed).any() and self._in_float64:
            # Eager mode's own rounding may have been blown up, where ours gives the true value.
            truth = _numbers(self._in_float64.tensors[name])
            if truth.shape == want.shape:
                wrong &= _distance(got, truth) > absolute + relative * truth.double().abs()
        if not wrong.any():
            return None
        at = tuple(wrong.nonzero()[0].tolist())
        count = f"{int(wrong.sum())} of {wrong.numel()} elements differ"
        return f"{count}; at {list(at)} it is {got[at].item()}, not {want[at].item()}"

    @cached_property
    def _in_float64(self) -> Observation | None:
        with suppress(Exception):  # the function may name a type of its own
            return observe(self.function, list(map(_widened, self.inputs)), self.around)
        return None

    @cached_property
    def _rounded_otherwise(self) -> list[Observation]:
        is_narrow = any(tensor.dtype in _NARROW for tensor in self.inputs)
        observations = [self._in_float64] if is_narrow and self._in_float64 else []
        for seed in range(_OTHER_ROUNDINGS):
            with OtherRounding(seed), suppress(Exception):  # a value may leave an op's domain
                observations.append(observe(self.function, self.inputs, self.around))
        return observations


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.dtype in (*_NARROW, torch.float32) else tensor


def _form(got: torch.Tensor, want: torch.Tensor) -> str | None:
    for attribute in ("dtype", "shape", "device", "layout"):
        if getattr(got, attribute) != getattr(want, attribute):
            return f"its {attribute} is {getattr(got, attribute)}, not {getattr(want, attribute)}"
    return None


def _strides(tensor: torch.Tensor) -> list[int]:
    """Those that mean something."""
    if tensor.layout != torch.strided or not tensor.numel():
        return []
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.to_dense().clone().cpu()  # A gradient may have no memory of its own.
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor.double() if tensor.is_floating_point() else tensor.long()


def _distance(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    gap = (got - want).double().abs().nan_to_num(torch.inf, torch.inf)
    return gap.masked_fill((got == want) | (got.isnan() & want.isnan()), 0)


def _sharing(tensors: dict[str, torch.Tensor], names: dict[str, torch.Tensor]) -> list[list[str]]:
    groups: dict[int, list[str]] = {}
    for name in names:
        tensor = tensors[name]
        if not name.startswith("gradient") and tensor.layout == torch.strided and tensor.numel():
            groups.setdefault(tensor.untyped_storage().data_ptr(), []).append(name)
    return [group for group in groups.values() if len(group) > 1]
