"""One CUDA graph. Inputs that move are copied in, and outputs are copied out into new tensors."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch

from firesteel.compat.private import storage_address
from firesteel.ir.dtypes import DType
from firesteel.ir.index import axis, symbol
from firesteel.ir.memory import Buffer
from firesteel.ir.program import Kernel, Store
from firesteel.ir.scalar import load
from firesteel.targets import tensors
from firesteel.targets.cuda.graphs.arena import Arena
from firesteel.targets.cuda.graphs.profile import Profile
from firesteel.targets.target import Launch, Run
from firesteel.targets.tensors import span_bytes

NUMBERS = (int, float, bool, type(None))


def copy_kernel(device: str) -> Kernel:
    """Launched as a batch of (target, source, bytes)."""
    byte = axis(0, symbol("length", 0, 1 << 20))
    target, source = (
        Buffer(name, name, DType.uint8, device, (byte.extent,), (1,)) for name in ("to", "from")
    )
    return Kernel((byte,), (), (Store(target, byte.index, load(source, byte.index)),), ())


class Recording:
    def __init__(
        self,
        run: Run,
        inputs: Sequence[Any],
        moving: Collection[int],
        profile: Profile,
        arena: Arena,
        copy: Launch,
    ) -> None:
        """Nothing runs here, and `inputs` stay as they are."""
        self.moving, self._arena, self._copy = frozenset(moving), arena, copy
        self._allocate = tensors.cuda_allocator(torch.device(profile.device))
        self._pinned = [position for position in profile.on_gpu if position not in moving]
        self._addresses = [inputs[position].data_ptr() for position in self._pinned]
        given = list(inputs)
        with arena.recording() as self._graph:
            for position in moving:
                tensor = inputs[position]
                given[position] = self._allocate(*_layout(tensor))
            outputs = run(given.copy())
        self._staged = [(n, given[n].data_ptr(), span_bytes(given[n])) for n in moving]
        # A replay lists its inputs and then one new tensor for each storage among the outputs.
        self._makers: list[Callable[[], torch.Tensor]] = []
        self._fetched: list[tuple[int, int, int]] = []
        self._outputs = self._recipes(outputs, given, profile)

    def _recipes(
        self, outputs: Sequence[Any], given: list[Any], profile: Profile
    ) -> list[tuple[int | None, Any]]:
        """For each output, the tensor that it is a view of and how, or None and its value."""
        holders = Counter(storage_address(each) for each in outputs if torch.is_tensor(each))
        homes: dict[int, int] = {}
        dtypes: dict[int, torch.dtype] = {}
        recipes: list[tuple[int | None, Any]] = []
        for position, output in enumerate(outputs):
            if isinstance(output, NUMBERS):
                recipes.append((None, output))
                continue
            layout = (output.shape, output.stride(), output.storage_offset())
            if (source := profile.aliases.get(position)) is not None:
                if storage_address(output) != storage_address(given[source]):
                    raise ValueError("an input had to be copied into its traced layout")
                view = (*layout[:2], layout[2] - given[source].storage_offset())
                recipes.append((source, None if output is given[source] else view))
                continue
            if dtypes.setdefault(storage_address(output), output.dtype) != output.dtype:
                raise ValueError("outputs of two types share memory")
            is_whole = span_bytes(output) == output.untyped_storage().nbytes()
            is_alone = is_whole and output.is_cuda and holders[storage_address(output)] == 1
            if storage_address(output) not in homes:
                homes[storage_address(output)] = len(given) + len(self._makers)
                self._add_maker(
                    output if is_alone else _flat(output), homes[storage_address(output)]
                )
            recipes.append((homes[storage_address(output)], None if is_alone else layout))
        return recipes

    def _add_maker(self, tensor: torch.Tensor, place: int) -> None:
        if tensor.is_cuda:
            self._makers.append(partial(self._allocate, *_layout(tensor)))
            self._fetched.append((place, tensor.data_ptr(), span_bytes(tensor)))
        else:
            self._makers.append(tensor.clone)

    def fits(self, inputs: list[Any]) -> bool:
        """Whether each input is where the graph reads it, or else can be copied there."""
        addresses = [inputs[position].data_ptr() for position in self._pinned]
        return addresses == self._addresses and all(
            inputs[n].is_cuda and inputs[n].untyped_storage().nbytes() >= size
            for n, _, size in self._staged
        )

    def replay(self, inputs: list[Any]) -> list[Any]:
        held = inputs + [make() for make in self._makers]
        inputs.clear()
        with self._arena.lock:
            if self._staged:
                self._copy(*[(to, held[n].data_ptr(), size) for n, to, size in self._staged])
            self._graph.replay()
            self._copy(*[(held[n].data_ptr(), source, size) for n, source, size in self._fetched])
        return [
            how if n is None else held[n] if how is None else tensors.alias(held[n], *how)
            for n, how in self._outputs
        ]


def _layout(tensor: torch.Tensor) -> tuple[Any, Any, torch.dtype]:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)
