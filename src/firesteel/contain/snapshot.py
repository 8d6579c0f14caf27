"""Saving what a graph can change, so that a failed or a trial run leaves no trace."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from firesteel.capture.modes import Modes
from firesteel.capture.tensors import is_plain, tensors_in
from firesteel.compat.private import has_saving_hooks
from firesteel.targets.tensors import is_freed

# A spare copy kept in case of a fault must not be what runs the job out of memory.
SPARE_BYTES = 2**30


def is_affordable(values: Iterable[Any]) -> bool:
    return sum(t.numel() * t.element_size() for t in tensors_in(values)) <= SPARE_BYTES


def accelerators_of(values: Iterable[Any]) -> set[torch.device]:
    """Where a graph with these inputs may draw random numbers, besides the CPU."""
    devices = {t.device for t in tensors_in(values) if t.device.type not in ("cpu", "meta")}
    if torch.cuda.is_initialized():
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    return devices


class RandomState:
    def __init__(self, accelerators: Iterable[torch.device]) -> None:
        self._cpu = torch.get_rng_state()
        self._others = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in accelerators
            if not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
        }

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for device, state in self._others.items():
            torch.get_device_module(device).set_rng_state(state, device)

    def has_moved(self) -> bool:
        now = RandomState(self._others)
        pairs = [(self._cpu, now._cpu), *((s, now._others[d]) for d, s in self._others.items())]
        return not all(torch.equal(before, after) for before, after in pairs)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw the numbers that followed this state again, then go back to the present."""
        present = RandomState(self._others)
        self.restore()
        try:
            yield
        finally:
            present.restore()


class Snapshot:
    """The random state, and the values of the inputs that a graph writes to."""

    def __init__(self, inputs: Sequence[Any], written: Iterable[int]) -> None:
        self.random = RandomState(accelerators_of(inputs))
        kept = [index for index in written if not is_freed(inputs[index])]
        self.values = {index: inputs[index].detach().clone() for index in kept}

    def restore(self, inputs: Sequence[Any]) -> None:
        self.random.restore()
        for index, value in self.values.items():
            target = inputs[index]
            with torch.inference_mode(target.is_inference()), torch.no_grad():
                if target.shape != value.shape:
                    target.resize_(value.shape)
                # Through `data`, so that autograd does not count this as another write.
                target.data.copy_(value)


def copies_of(values: Sequence[Any], floats: torch.dtype | None = None) -> list[Any]:
    """Detached copies with the same strides and the same overlaps, optionally in a wider type."""
    storages: dict[tuple[Any, ...], torch.Tensor] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        dtype = floats if floats and tensor.is_floating_point() else tensor.dtype
        if not is_plain(tensor) or tensor.is_conj() or tensor.is_neg() or tensor.numel() == 0:
            return tensor.detach().to(dtype, copy=True)
        storage = tensor.untyped_storage()
        key = (tensor.device, storage.data_ptr(), tensor.dtype)
        if key not in storages:
            length = storage.nbytes() // tensor.element_size()
            storages[key] = tensor.detach().as_strided((length,), (1,), 0).to(dtype, copy=True)
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        return storages[key].as_strided(*layout).data

    return [copy(value) if isinstance(value, torch.Tensor) else value for value in values]


def like_in_autograd(copies: Sequence[Any], originals: Sequence[Any]) -> list[Any]:
    """Make each copy require gradients, and be a leaf or not, as its original does."""

    def imitate(copy: Any, original: Any) -> Any:
        if not isinstance(original, torch.Tensor) or not original.requires_grad:
            return copy
        copy.requires_grad_()
        if original.is_leaf:
            return copy
        inner = copy.clone()  # A graph may write to an input that is not a leaf.
        return inner if inner.stride() == copy.stride() else copy

    return list(map(imitate, copies, originals))


@contextmanager
def without_trace(inputs: Sequence[Any]) -> Iterator[None]:
    """For a run on copies of `inputs` that the program must not notice."""
    with ExitStack() as stack:
        stack.callback(RandomState(accelerators_of(inputs)).restore)
        stack.callback(Modes.current().restore)
        if has_saving_hooks():  # An enclosing activation checkpoint counts what is saved.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda t: t))
        yield
