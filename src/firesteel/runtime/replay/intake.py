"""Checks a segment's tensors at each replay. It is quick for those that are as they were."""

import operator
from collections.abc import Mapping, Set
from itertools import compress, count
from typing import Any

import torch

from firesteel.compat import private
from firesteel.diagnose.handlers import is_from_a_handler
from firesteel.ir.host import Doubt
from firesteel.ir.index import Atom
from firesteel.ir.memory import Buffer
from firesteel.ir.origin import CompilerError
from firesteel.runtime.replay.case import Case, Evaluator
from firesteel.runtime.replay.memory import varies
from firesteel.targets.commands import KERNEL_ALIGNMENT, LIBRARY_ALIGNMENT, layout_of
from firesteel.targets.tensors import conform, require_storage

address_of = torch.Tensor.data_ptr


class Intake:
    """For the cases that differ only in `elastic` symbols."""

    def __init__(
        self,
        tensors: Mapping[Buffer, Doubt],
        device: str,
        in_libraries: Set[Any],
        elastic: Set[Atom],
        case: Case,
    ) -> None:
        self._device, doubts = torch.device(device), list(tensors.values())
        varying = {n: item for n, item in enumerate(tensors) if varies(item, elastic)}
        self._fixed = {  # the layouts that are in doubt, by position
            n: layout_of(case.layout(item))
            for n, item in enumerate(tensors)
            if Doubt.LAYOUT in doubts[n] and n not in varying
        }
        self._spans = [  # of those whose storage may be too short
            case.layout(item).span if Doubt.STORAGE in doubts[n] and n not in varying else 0
            for n, item in enumerate(tensors)
        ]
        layouts = {n: layout_of(item) for n, item in varying.items() if Doubt.LAYOUT in doubts[n]}
        spans = [
            (n, item.whole.end * item.dtype.size)
            for n, item in varying.items()
            if Doubt.STORAGE in doubts[n]
        ]
        self._varying = Evaluator((layouts, spans))
        self._masks = [
            (LIBRARY_ALIGNMENT if item in in_libraries else KERNEL_ALIGNMENT) - 1
            for item in tensors
        ]
        self._are_as_before: Any = None
        self._last: tuple[list[int], bytes] = [-1] * len(tensors), bytes(len(tensors))

    def admit(self, inputs: list[Any], case: Case) -> tuple[list[int], bytes] | None:
        """The addresses, and their residues. A tensor that is not as traced gets a copy.

        None if there can be none. The launcher then raises the error, unless a library takes it.
        """
        try:
            return self._admit(inputs, case)
        except (AttributeError, CompilerError, RuntimeError) as error:
            if is_from_a_handler(error):
                raise
            return None

    def _admit(self, inputs: list[Any], case: Case) -> tuple[list[int], bytes]:
        if self._fixed and not (
            self._are_as_before and self._are_as_before(*map(inputs.__getitem__, self._fixed))
        ):
            self._conform(inputs, self._fixed)
            self._are_as_before = private.likeness_test([inputs[n] for n in self._fixed])
        layouts, spans = self._varying(case)
        self._conform(inputs, layouts)
        addresses, last = list(map(address_of, inputs[: len(self._masks)])), self._last
        if addresses != last[0]:  # A storage that is resized also moves.
            residues = bytearray(last[1])
            for n in compress(count(), map(operator.ne, addresses, last[0])):
                spans.append((n, self._spans[n]))
                residues[n] = addresses[n] & self._masks[n]
            last = addresses, bytes(residues)
        for n, span in spans:
            storage = inputs[n].untyped_storage() if span else None
            if storage is not None and storage.data_ptr() + storage.nbytes() < addresses[n] + span:
                require_storage(inputs[n])
        self._last = last
        return last

    def _conform(self, inputs: list[Any], layouts: Mapping[int, Any]) -> None:
        for n, (sizes, strides, dtype) in layouts.items():
            inputs[n] = conform(inputs[n], sizes, strides, dtype, self._device)
