"""A generated program, as Python source and a description of its inputs."""

from dataclasses import dataclass

import torch

from sweeps.routes import Function
from sweeps.surroundings import Surroundings


@torch.library.custom_op("sweeps::count_up_", mutates_args={"x"})
def _count_up_(x: torch.Tensor) -> None:
    x += 1


def count_up(x: torch.Tensor) -> torch.Tensor:
    _count_up_(x)
    return x


NAMESPACE = {"__name__": __name__, "torch": torch, "F": torch.nn.functional, "count_up": count_up}
_DATA = {
    "halves": lambda halves: halves,  # whose sums and products are exact
    "weights": lambda halves: halves / 16,
    "constant": lambda halves: halves.flatten()[:1].sum().expand(halves.shape) + 0.1,
    "far from zero": lambda halves: halves + 10_000,
    "huge": lambda halves: halves * 1e17,
    "tiny": lambda halves: halves * 1e-17,
}
_SPECIAL = (float("nan"), float("inf"), -float("inf"), -0.0)


@dataclass(frozen=True)
class Input:
    name: str
    dims: tuple[int, ...]  # positions in the program's list of sizes
    dtype: torch.dtype
    layout: str  # "contiguous", "permuted", "gapped" or "offset"
    has_special_values: bool
    requires_grad: bool
    data: str = "halves"  # for a float, one of `_DATA`

    def make(self, sizes: tuple[int, ...], generator: torch.Generator, device: str) -> torch.Tensor:
        shape = [sizes[dim] for dim in self.dims]
        stored = {
            "permuted": shape[1:] + shape[:1],
            "gapped": [*shape[:-1], *(2 * size for size in shape[-1:])],
            "offset": [size + 1 for size in shape],
        }.get(self.layout, shape)
        values = torch.randint(-8, 9, stored, generator=generator)
        if self.dtype.is_floating_point:
            is_too_narrow = self.dtype is torch.float16 and self.data != "constant"
            values = values / 2 if is_too_narrow else _DATA[self.data](values / 2)
            for special in _SPECIAL if self.has_special_values else ():
                values[torch.rand(stored, generator=generator) < 0.02] = special
        elif not self.dtype.is_signed:
            values = values.clamp(min=0)
        tensor = values.to(device=device, dtype=self.dtype)
        if shape and self.layout == "permuted":
            tensor = tensor.movedim(-1, 0)
        elif shape and self.layout == "gapped":
            tensor = tensor[..., ::2]
        elif self.layout == "offset":
            tensor = tensor[(slice(1, None),) * len(shape)]
        return tensor.detach().requires_grad_(self.requires_grad)


@dataclass(frozen=True)
class Program:
    seed: int
    inputs: tuple[Input, ...]
    sizes: tuple[tuple[int, ...], ...]  # one list for each call
    statements: tuple[str, ...] = ()
    results: tuple[str, ...] = ()
    surroundings: Surroundings = Surroundings()  # noqa: RUF009

    @property
    def source(self) -> str:
        lines = [*self.statements, f"return ({', '.join(self.results)},)"]
        heading = f"def program({', '.join(each.name for each in self.inputs)}):"
        return "\n    ".join([heading, *lines])

    def function(self) -> Function:
        namespace = dict(NAMESPACE)
        exec(self.source, namespace)
        return namespace["program"]

    def calls(self, device: str) -> list[list[torch.Tensor]]:
        generator = torch.Generator().manual_seed(self.seed)
        return [
            [each.make(sizes, generator, device) for each in self.inputs] for sizes in self.sizes
        ]

    def __str__(self) -> str:
        notes = [
            f"# {each.name}: {each.dtype}, {each.data}, {each.layout}, "
            + f"requires_grad={each.requires_grad}, "
            + " then ".join(str([sizes[dim] for dim in each.dims]) for sizes in self.sizes)
            for each in self.inputs
        ]
        return "\n".join([f"# {self.surroundings}", *notes, self.source])
