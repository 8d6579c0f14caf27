"""An NVIDIA GPU's part in recording: its own kernels and its libraries' calls, as commands."""

import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from firesteel.compat import private
from firesteel.ir.program import Kernel
from firesteel.targets.commands import Command, Late, Relocation, Replay, Signature, Template
from firesteel.targets.cuda.graphs import allocations, chores, pool
from firesteel.targets.cuda.graphs.capture import Outcome, capture_twice
from firesteel.targets.cuda.graphs.nodes import Copy, Fill, Grid, Node, Unrecordable
from firesteel.targets.cuda.graphs.recordable import is_recordable
from firesteel.targets.cuda.graphs.relocation import relocate
from firesteel.targets.cuda.graphs.sequence import LaunchSequence, drop_graphs
from firesteel.targets.cuda.graphs.threads import other_threads_are_waiting
from firesteel.targets.cuda.graphs.trial import passes_trial
from firesteel.targets.cuda.nvrtc import Chip
from firesteel.targets.target import LoadedKernel

OLDEST_DRIVER = (12, 4)  # the first that tells the layout of a kernel's arguments
_OLDEST_TO_OVERLAP = 90

log = logging.getLogger(__name__)
_capturing = threading.Lock()  # The streams for that belong to the process.
_drawing = threading.Lock()


class _Templates(dict[Hashable, Template | None]):
    """A thread's own, since cuDNN unloads the kernels that it has made for one when it ends."""


class CudaRecorder:
    def __init__(
        self, device: torch.device, chip: Chip, load: Callable[[Kernel, str, bool], LoadedKernel]
    ) -> None:
        """`load` builds a kernel with a name, as a batch or not."""
        self._device, self._chip, self._load = device, chip, load
        self._chores: dict[str, LoadedKernel] = {}
        self._local = threading.local()
        self._pool = pool.default_pool(device.index) if allocations.is_asynchronous() else None

    def takes(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return is_recordable(op, args, kwargs)

    def context(self) -> Hashable:
        if private.count_dispatch_modes() or torch.cuda.is_current_stream_capturing():
            return None
        # Launches of one graph wait for each other, so each stream gets its own.
        return private.current_cuda_stream(self._device.index), private.cuda_library_settings()

    def lease(self) -> Any:
        return weakref.ref(self._templates)

    @property
    def _templates(self) -> _Templates:
        return vars(self._local).setdefault("templates", _Templates())

    def templates(self, signatures: Sequence[Signature]) -> list[Template | None] | None:
        known, settings = self._templates, private.cuda_library_settings()
        keys = [(repr(signature), settings) for signature in signatures]
        if new := {k: each for k, each in zip(keys, signatures, strict=True) if k not in known}:
            if not allocations.can_be_followed():
                log.info("library calls are not recorded, as their memory cannot be followed")
                return [None] * len(signatures)
            if not other_threads_are_waiting() or not _capturing.acquire(blocking=False):
                return None
            try:
                known.update(zip(new, self._capture(list(new.values())), strict=True))
            finally:
                _capturing.release()
        return [known[key] for key in keys]

    def _capture(self, signatures: list[Signature]) -> list[Template | None]:
        try:
            with torch.no_grad():
                captures = capture_twice(signatures, self._device)
                return list(map(self._template, signatures, captures))
        finally:
            allocations.free_workspaces_if_safe()
            torch.cuda.empty_cache()  # No other stream could use what the captures' have cached.

    def _template(self, signature: Signature, captures: tuple[Outcome, Outcome]) -> Template | None:
        try:
            first, second = captures
            if isinstance(first, Unrecordable) or isinstance(second, Unrecordable):
                raise Unrecordable(first if isinstance(first, Unrecordable) else second)
            found = relocate(first, second)
            commands = [
                command
                for node, relocations in zip(first.nodes, found.relocations, strict=True)
                for command in self._commands_for(node, relocations)
            ]
            for result, scratch, offset, size in found.fetches:
                commands += self._copy(Late(result), Late(scratch, offset, offset), size)
            template = Template(commands, found.scratch, first.draws)
            if not passes_trial(signature, template, self._one_by_one, self._device):
                raise Unrecordable("its replay gave other results")
            return template
        except Unrecordable as reason:
            log.info("%s is not recorded: %s", signature.function, reason)
            return None

    def _commands_for(self, node: Node, relocations: Sequence[Relocation]) -> list[Command]:
        if isinstance(node.work, Grid):
            return [Command(node.work, node.arguments, relocations)]
        words = memoryview(node.arguments).cast("Q")
        target, *source = (Late(slot, offset, words[n]) for n, slot, offset in sorted(relocations))
        if isinstance(node.work, Copy):
            return self._copy(target, source[0], node.work.length)
        work: Fill = node.work
        fill = self._chore(f"fill_{work.width}", chores.fill_kernel, work.width)
        return self.commands(fill, [(target, work.value, work.length)])

    def _copy(self, target: Late, source: Late, size: int) -> list[Command]:
        return self.commands(self._chore("copy", chores.copy_kernel), [(target, source, size)])

    def stores(self, words: Sequence[tuple[Late, Late]]) -> list[Command]:
        return self.commands(self._chore("store", chores.store_kernel), words)

    def _chore(self, name: str, make: Callable[..., Kernel], *more: int) -> LoadedKernel:
        if name not in self._chores:
            kernel = make(str(self._device), *more)
            self._chores[name] = self._load(kernel, f"firesteel_{name}", not kernel.outer)
        return self._chores[name]

    def commands(self, launch: Any, members: Sequence[Sequence[Any]]) -> list[Command]:
        samples = [[a.sample if isinstance(a, Late) else a for a in member] for member in members]
        return [
            Command(
                Grid(
                    function.handle,
                    (blocks, 1, 1, function.threads, 1, 1, function.shared_bytes),
                    awaits_inputs=self._chip.arch >= _OLDEST_TO_OVERLAP,
                ),
                packed,
                [each for n, word in places for each in _relocations(members[n], word)],
            )
            for function, blocks, packed, places in launch.starts(samples)
        ]

    def draw(self, count: int) -> tuple[int, int]:
        generator = torch.cuda.default_generators[self._device.index]
        with _drawing:
            offset = generator.get_offset()
            generator.set_offset(offset + count)
        return generator.initial_seed(), offset

    def replay(self, commands: Sequence[Command]) -> Replay:
        return LaunchSequence(commands, self._device.index)

    def steady_addresses(self) -> AbstractContextManager[None]:
        return pool.reusing_in_stream_order(self._pool) if self._pool else nullcontext()

    def _one_by_one(self, commands: Sequence[Command]) -> Replay:
        return LaunchSequence(commands, self._device.index, wants_graph=False)

    def release(self) -> None:
        drop_graphs()


def _relocations(arguments: Sequence[Any], first_word: int) -> Iterator[Relocation]:
    for word, argument in enumerate(arguments, first_word):
        if isinstance(argument, Late):
            yield Relocation(word, argument.slot, argument.offset)
