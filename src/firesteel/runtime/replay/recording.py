"""One segment as commands whose every address is open, and whose own kernels take any size.

It owns no tensor. A replay allocates its outputs and its arena as any op would, and writes their
addresses and those of its inputs into the commands. So nothing is copied, and nothing is held.
"""

import struct
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import replace
from itertools import starmap
from typing import Any, NamedTuple

from firesteel.compat.private import reinterpret
from firesteel.ir.host import HostProgram, Launch, LibraryCall, Value
from firesteel.ir.index import Atom, Index, Poly
from firesteel.ir.memory import Buffer, Handle, View
from firesteel.ir.program import leaves, map_leaves, named_in
from firesteel.runtime.launcher import Linker
from firesteel.runtime.replay.case import Case, Evaluator
from firesteel.runtime.replay.draws import Draws
from firesteel.runtime.replay.intake import address_of
from firesteel.runtime.replay.memory import arena_of, packs_of, varies
from firesteel.runtime.replay.steps import Op, tensors_among
from firesteel.schedule.arena import Place
from firesteel.targets.commands import Command, Late, Recorder, Template, layout_of

_WORD = struct.Struct("Q")


class _Sized(NamedTuple):
    """What a replay takes for one set of sizes."""

    case: Case
    layouts: list[Any]  # of all that it allocates
    sizes: list[int]  # for their slots
    kernels: list[tuple[Sequence[int], Any]]  # commands, and the grid that they now have


class Recording:
    """Its slots hold, in this order: the addresses of the inputs, the arena's blocks, the packs
    and the other outputs; the kernels' numbers and elastic sizes; and the random states.

    A symbol is `elastic` if no library call depends on it, and may then differ in each replay.
    """

    def __init__(
        self,
        program: HostProgram,
        device: str,
        case: Case,
        elastic: Set[Atom],
        templates: Mapping[LibraryCall, Template],
        linker: Linker,
        recorder: Recorder,
    ) -> None:
        self._recorder, self._linker, self._allocate = recorder, linker, linker.allocators[device]
        self.lease = recorder.lease()
        work, results = program.work, named_in(program.outputs)
        inputs, outputs = (tensors_among(each, work, device) for each in (program.inputs, results))
        blocks, arena = arena_of(program, device, {*inputs, *outputs}, case, elastic, templates)
        saved = [item for item in outputs if item in program.saved and not varies(item, elastic)]
        packs, packed = packs_of(saved, case)
        arena |= {item: Place(len(blocks) + n, offset) for item, (n, offset) in packed.items()}
        made = [*blocks, *packs, *(item for item in outputs if item not in packed)]
        shown = {each.buffer: each for each in program.outputs if isinstance(each, View)}
        self._views = [
            (len(blocks) + n, *layout_of(case.layout(shown[item]))[:2], offset // item.dtype.size)
            for item, (n, offset) in packed.items()
        ]
        order = {item: n for n, item in enumerate([*made, *packed, *results[len(outputs) :]])}
        self._order = [order[item] for item in results]
        self._host_outputs = results[len(outputs) :]
        given = dict.fromkeys(leaves([step.members for step in work if isinstance(step, Launch)]))
        numbers = [item for item in given if isinstance(item, Handle)]
        sizes = [item for item in given if isinstance(item, Poly) and varies(item, elastic)]
        positions = {item: position for position, item in enumerate(program.inputs)}
        self._numbers = [positions[number] for number in numbers]

        slots: list[Any] = [*inputs, *made, *numbers, *sizes]
        self._places: dict[Hashable, Late] = {
            **{item: Late(n, 0, case.residues.get(item, 0)) for n, item in enumerate(slots)},
            **{key: Late(len(inputs) + block, offset) for key, (block, offset) in arena.items()},
        }
        self._draws = Draws(len(slots), positions)
        commands: list[Command] = []
        # By their kind and their sizes, launches whose grids change: one, and the commands of all.
        alike: dict[tuple[int, tuple[Poly, ...]], tuple[Launch, list[int]]] = {}
        kinds: dict[Hashable, int] = {}  # by all else that a grid depends on
        for step in work:
            if isinstance(step, LibraryCall):
                commands += self._call(step, templates[step], case)
                continue
            assert isinstance(step, Launch)
            own = self._launch(step, case)
            if any(isinstance(a, Poly) and a in self._places for a in step.members[0]):
                samples = [getattr(a, "sample", a) for a in self._arguments(step, case)[0]]
                kind = kinds.setdefault((step.unit, *samples), len(kinds))
                key = kind, tuple(a for a in step.members[0] if isinstance(a, Poly))
                alike.setdefault(key, (step, []))[1].extend([len(commands)] * len(own))
            commands += own
        stores = recorder.stores(self._draws.stores) if self._draws.stores else []
        self._elastic = [(step, [len(stores) + n for n in ns]) for step, ns in alike.values()]
        self._replay = recorder.replay([*stores, *commands])
        layouts = [layout_of(shown.get(item, item)) for item in made]
        self._evaluate = Evaluator((layouts, sizes, list(alike)))
        self._sized: _Sized | None = None

    def _arguments(self, launch: Launch, case: Case) -> Any:
        def late(argument: Value | Index) -> Any:
            if isinstance(argument, Buffer | Handle):
                return self._places[argument]
            size = case.size(argument)
            is_late = isinstance(argument, Poly) and argument in self._places
            return Late(self._places[argument].slot, 0, size) if is_late else size

        return map_leaves(launch.members, late)

    def _launch(self, launch: Launch, case: Case) -> list[Command]:
        kernel = self._linker.kernels[launch.unit]
        return self._recorder.commands(kernel, self._arguments(launch, case))

    def _call(self, call: LibraryCall, template: Template, case: Case) -> list[Command]:
        op, places = Op.of(call), self._places
        views = [leaf for leaf in leaves((op.args, op.kwargs)) if isinstance(leaf, View)]
        own = [
            replace(places[v.buffer], offset=places[v.buffer].offset + case.offset(v))
            for v in views
        ]
        own += [places[item] for item in op.results]
        own += [places[call, number] for number in range(len(template.scratch))]
        own += [places[call]] if call in places else []
        self._draws.add(op, template.draws, places, call)
        return [command.moved(own) for command in template.commands]

    def _sized_for(self, case: Case) -> _Sized | None:
        """None if a kernel had work when it was recorded and has none now, or the reverse."""
        layouts, sizes, keys = self._evaluate(case)
        kernels: list[tuple[Sequence[int], Any]] = []
        known: dict[Hashable, list[Command]] = {}  # Each layer has symbols of its own, all equal.
        for (launch, numbers), key in zip(self._elastic, keys, strict=True):
            if (commands := known.get(key)) is None:
                commands = known[key] = self._launch(launch, case)
            if bool(commands) != bool(numbers):
                return None
            kernels += [(numbers, command.kernel) for command in commands]
        return _Sized(case, layouts, list(map(_word, sizes)), kernels)

    def replay(self, inputs: list[Any], addresses: list[int], case: Case) -> list[Any] | None:
        """Until it launches, it changes nothing. So a lack of memory leaves a way back."""
        if (sized := self._sized) is None or sized.case is not case:
            if (sized := self._sized_for(case)) is None:
                return None
            self._sized = sized
        made = list(starmap(self._allocate, sized.layouts))
        slots = [*addresses, *map(address_of, made)]
        slots += [_word(inputs[position]) for position in self._numbers]
        slots += sized.sizes
        made += [
            reinterpret(made[n], sizes, steps, start) for n, sizes, steps, start in self._views
        ]
        if self._draws.is_needed:
            states, on_host = self._draws.take(inputs, self._host_outputs, self._recorder)
            slots += states
            made += on_host
        self._replay(slots, sized.kernels)
        inputs.clear()
        return list(map(made.__getitem__, self._order))


def _word(number: float) -> int:
    return _WORD.unpack(struct.pack("d" if isinstance(number, float) else "q", number))[0]
