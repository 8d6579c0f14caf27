"""The release of torch that is installed, and what it is too old for. Any can import this."""

import functools
import warnings
from enum import Enum
from typing import Any

import torch

RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
OLDEST = (2, 6)


class Feature(Enum):
    """What switches off with an older torch. Each costs time, and none changes a result."""

    BLOCKS = (2, 10), "Repeated blocks are traced one by one, so a first call takes longer"
    WARM_START = (2, 10), "Built kernels are cached, but each start traces the model again"
    FLAT_GUARDS = (2, 10), "Dynamo's guards stay a tree, which costs a large model milliseconds"
    CUDA_GRAPHS = (2, 10), "A GPU's kernels are launched one by one, without CUDA graphs"

    def __init__(self, since: tuple[int, int], loss: str) -> None:
        self.since, self.loss = since, loss

    @property
    def is_on(self) -> bool:
        return self.since <= RELEASE


def is_supported() -> bool:
    """If it is not, this says so, once."""
    if RELEASE < OLDEST:
        _warn_of_age()
    return RELEASE >= OLDEST


@functools.cache
def _warn_of_age() -> None:
    need = "Firesteel needs torch {}.{} or newer".format(*OLDEST)
    text = f"{need}, and this is torch {torch.__version__}. The program runs uncompiled."
    warnings.warn_explicit(text, UserWarning, "<firesteel>", 0)


def left_as_it_is(model: Any) -> Any:
    """What compiling gives with a torch that is too old. Without a model, that is a decorator."""
    return left_as_it_is if model is None else model
