"""An OpInfo entry's samples, as one function of their tensors."""

import copy
import functools
import random
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from sweeps.judging import Reference
from sweeps.known import CONVOLUTIONS
from sweeps.routes import Function

with warnings.catch_warnings():  # It imports whatever is installed, with all its deprecations.
    warnings.simplefilter("ignore")
    from torch.testing._internal import common_methods_invocations as database

_SPECIAL = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1, -1, 0.5, 3, -3, 100, -100])
# The special values for which eager mode's answer is an accident of how it is written.
_LEFT_OUT = {
    # The order of a sum decides between infinity and NaN.
    r"(var|std)_mean|(group|instance|batch|layer)_norm": _SPECIAL.isinf(),
    # It gives NaN where the answer is infinite, or overflows or cancels on the way to it.
    r"gelu|soft_margin_loss|interpolate|upsample": _SPECIAL.abs() >= 100,
    # The gradient at NaN depends on whether the element falls in a vector or in the tail.
    r"hardtanh|relu6|hardswish|shrink": _SPECIAL.isnan(),
}
# For an integer divisor of zero, a GPU gives any value. A CPU refuses those samples.
_DIVISIONS = r"div|mod|remainder"

# Random ops are wrapped to seed themselves, which no graph can hold. We seed each run instead.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


@dataclass(frozen=True)
class Variant:
    dtype: torch.dtype
    gradients: bool = False
    inputs: str = "plain"  # or "noncontiguous", or "special" for NaN, infinities and ties
    symbolic: bool = False


USUAL = "float32"
VARIANTS = {
    USUAL: Variant(torch.float32, gradients=True),
    "special": Variant(torch.float32, gradients=True, inputs="special"),
    "int64": Variant(torch.int64),
    "bool": Variant(torch.bool),
    "uint8": Variant(torch.uint8),
    "bfloat16": Variant(torch.bfloat16, gradients=True),
    "noncontiguous": Variant(torch.float32, inputs="noncontiguous"),
    "float16": Variant(torch.float16),
    "float64": Variant(torch.float64),
    "symbolic": Variant(torch.float32, symbolic=True),
}


@functools.cache
def entries() -> dict[str, Any]:
    return {entry.full_name: entry for entry in database.op_db}


def chosen_samples(entry: Any, name: str, device: str, most: int | None) -> list[Any]:
    """Each variant draws its own `most`, from the samples that eager mode can run."""
    variant, kind = VARIANTS[name], torch.device(device).type
    dtype, supported = variant.dtype, entry.supported_dtypes(kind)
    if name == USUAL and dtype not in supported:
        dtype = torch.int64 if torch.int64 in supported else torch.complex64
    if dtype not in supported:
        return []
    trains = variant.gradients and dtype in entry.supported_backward_dtypes(kind)
    torch.manual_seed(0)
    samples = list(entry.sample_inputs(device, dtype, requires_grad=trains, set_seed=False))
    random.Random(name).shuffle(samples)
    chosen = []
    for sample in samples:
        if "batch_norm" in entry.name:  # Its samples share running statistics, which it changes.
            sample = sample.transform(copy.deepcopy)
        if variant.inputs == "noncontiguous":
            sample = sample.noncontiguous()
        elif variant.inputs == "special":
            sample = sample.transform(functools.partial(_with_special_values, entry.name))
            if re.search(CONVOLUTIONS, entry.name):
                # Such a weight times the zeros of padding is a difference that docs/limits.md has.
                sample.args[0].detach().nan_to_num_(1, 2, -2)
        try:
            Reference(*as_function(entry, [sample]))
            if kind != "cpu" and not dtype.is_floating_point and re.search(_DIVISIONS, entry.name):
                function, inputs = as_function(entry, [sample])
                function(*(each.cpu() for each in inputs))
        except Exception:
            continue
        chosen.append(sample)
        if len(chosen) == most:
            break
    return chosen


def _with_special_values(name: str, value: Any) -> Any:
    if not torch.is_tensor(value) or not value.is_floating_point():
        return value
    kept = (_SPECIAL[~unwanted] for names, unwanted in _LEFT_OUT.items() if re.search(names, name))
    choices = next(kept, _SPECIAL)
    special = choices[torch.randint(len(choices), value.shape)].to(value)
    is_special = torch.rand(value.shape, device=value.device) < 0.3
    return torch.where(is_special, special, value).detach().requires_grad_(value.requires_grad)


def _tensors(result: Any) -> list[torch.Tensor]:
    leaves = [leaf for leaf in tree_leaves(result) if leaf is not None]
    return [leaf if isinstance(leaf, torch.Tensor) else torch.tensor(leaf) for leaf in leaves]


def as_function(entry: Any, samples: Sequence[Any]) -> tuple[Function, list[torch.Tensor]]:
    """It is written out call by call, as a user would, since Dynamo cannot resume in a loop."""
    namespace = {"__name__": __name__, "op": entry.op, "tensors": _tensors}
    inputs: list[torch.Tensor] = []

    def spell(value: Any) -> str:
        if torch.is_tensor(value):
            inputs.append(value)
            return f"x{len(inputs) - 1}"
        if type(value) in (list, tuple):
            items = "".join(f"{spell(item)}, " for item in value)
            return f"[{items}]" if type(value) is list else f"({items})"
        if value is None or type(value) in (bool, int):
            return repr(value)
        name = f"constant{len(namespace)}"
        namespace[name] = value
        return name

    lines = ["results = []"]
    for sample in samples:
        arguments = [spell(value) for value in (sample.input, *sample.args)]
        arguments += [f"{key}={spell(value)}" for key, value in sample.kwargs.items()]
        lines.append(f"results += tensors(op({', '.join(arguments)}))")
    heading = f"def samples({', '.join(f'x{n}' for n in range(len(inputs)))}):"
    exec("\n    ".join([heading, *lines, "return tuple(results)"]), namespace)
    return namespace["samples"], inputs
