"""What a workload is given, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")
# Each list is compared with eager's as one vector, since some gradients are pure rounding noise.
Results = dict[str, list[Tensor]]


@dataclass(frozen=True)
class Setup:
    device: str
    dtype: torch.dtype
    compile: Callable[..., Any]  # An exporter also takes the sizes that vary.
    exports: bool = False

    def pick(self, *, cpu: T, gpu: T) -> T:
        return cpu if self.device == "cpu" else gpu

    def randn(self, *shape: int) -> Tensor:
        # Drawn in float32, so that a seed gives the same values in every type.
        return torch.randn(shape, device=self.device).to(self.dtype)

    def randint(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, device=self.device)

    def build(self, make: Callable[[], nn.Module]) -> nn.Module:
        """A GPU's model is made in 16 bits, as a large one must be. Its float32 form is widened."""
        torch.set_default_dtype(self.pick(cpu=torch.float32, gpu=torch.bfloat16))
        try:
            with torch.device(self.device):
                model = make()
        finally:
            torch.set_default_dtype(torch.float32)
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.dtype == torch.bfloat16:
                tensor.data = tensor.data.to(self.dtype)
        return model


@dataclass(frozen=True)
class Workload:
    step: Callable[[], Results]
    sizes: str
    # The least that a step must read and write, for those that memory bandwidth bounds.
    bytes_moved: int | None = None
    weight_bytes: int | None = None  # that a step's products must read


def replace_linears(module: nn.Module, wrap: Callable[[nn.Linear], nn.Module]) -> nn.Module:
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, wrap(child))
        else:
            replace_linears(child, wrap)
    return module


def inference_step(function: Callable[..., Any], *inputs: Any) -> Callable[[], Results]:
    @torch.no_grad()
    def step() -> Results:
        output = function(*inputs)
        return {"output": list(output) if isinstance(output, tuple) else [output]}

    return step


def training_step(
    loss_of: Callable[[], Tensor], weights: Sequence[Tensor]
) -> Callable[[], Results]:
    """Forward and backward. The optimizer has a workload of its own."""

    def step() -> Results:
        loss = loss_of()
        loss.backward()
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        for weight in weights:
            weight.grad = None
        return {"loss": [loss.detach()], "gradients": gradients}

    return step
