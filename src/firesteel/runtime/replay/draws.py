"""Random numbers in a recording: each op reads a seed and an offset that the replay stores for it.

The generator advances by what the ops would have drawn one by one, so the numbers are eager's.
"""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from firesteel.ir.host import Value
from firesteel.runtime.replay.steps import Op
from firesteel.targets.commands import Late, Recorder

STATE = struct.Struct("QQ")  # a generator's seed and offset
_WORDS = 1 << 64


class Draws:
    """Its slots are the generator's state, and then whatever the host's tensors among the inputs
    hold: a state that a checkpoint saved, or a seed or offset that attention did."""

    def __init__(self, first_slot: int, inputs: Mapping[Value, int]) -> None:
        self._first_slot, self._inputs = first_slot, inputs
        self._given: dict[Value, int] = {}  # by the first slot of each
        self._slot_count, self._drawn = 2, 0
        self._made: dict[Value, tuple[int, int, int | None]] = {}  # slot, drawn, and which word
        self.stores: list[tuple[Late, Late]] = []

    def add(self, op: Op, draws: int | None, places: Mapping[Any, Late], call: Any) -> None:
        """If it `draws`, the op reads its state at the place of its `call`."""
        slot, drawn = (self._take(op.given_state, 2), 0) if op.given_state else (0, self._drawn)
        if draws is not None:
            own, seed = places[call], self._first_slot + slot
            self.stores.append((own, Late(seed)))
            self.stores.append((replace(own, offset=own.offset + 8), Late(seed + 1, drawn)))
            self._drawn += 0 if op.given_state else draws
        if op.saved_state:
            self._made[op.saved_state] = slot, drawn, None
        for seed_word, word in op.host_seeds.items():
            if seed_word in op.results:
                self._made[seed_word] = slot, drawn, word
            elif seed_word in self._inputs:
                value = Late(self._first_slot + self._take(seed_word, 1))
                self.stores.append((places[seed_word], value))

    def _take(self, given: Value, count: int) -> int:
        if given not in self._given:
            self._given[given] = self._slot_count
            self._slot_count += count
        return self._given[given]

    @property
    def is_needed(self) -> bool:
        return bool(self.stores or self._made)

    def take(
        self, inputs: list[Any], outputs: Sequence[Value], recorder: Recorder
    ) -> tuple[list[int], list[torch.Tensor]]:
        """The values of its slots for one replay, and those outputs that are the host's."""
        given: list[int] = []
        for item in self._given:
            value = inputs[self._inputs[item]].tolist()
            given += [value % _WORDS] if isinstance(value, int) else STATE.unpack(bytes(value))
        slots, made = [*recorder.draw(self._drawn), *given], []
        for slot, drawn, word in map(self._made.__getitem__, outputs):
            packed = bytearray(STATE.pack(slots[slot], slots[slot + 1] + drawn))
            if word is None:
                made.append(torch.frombuffer(packed, dtype=torch.uint8))
            else:
                made.append(torch.frombuffer(packed, dtype=torch.int64)[word].clone())
        return slots, made
