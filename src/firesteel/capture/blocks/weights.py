"""Makes an input of a weight that the guards of a `Likeness` already cover."""

from typing import Any

import torch
from torch._dynamo.variables.builder import VariableBuilder
from torch._guards import Source

from firesteel.capture.blocks.variables import Variable


def add_weight(tx: Any, source: Source, value: torch.Tensor, like: Variable) -> Variable:
    return VariableBuilder(tx, source)(value)
