"""Fakes for the results of a call, made without running its ops."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from firesteel.capture.tensors import empty_fake, storage_of


class FakeResults:
    """New ones lie in memory as these do, and share it as these do."""

    def __init__(self, examples: Sequence[torch.Tensor]) -> None:
        self._layouts = [_Layout(each) for each in examples]
        self._sharers = Counter(layout.storage for layout in self._layouts)
        kinds = {(e.storage, e.dtype, e.requires_grad) for e in self._layouts}
        is_odd = any(e.is_conj() or e.is_neg() or (e.requires_grad and e.is_leaf) for e in examples)
        self.can_be_made = len(kinds) == len(self._sharers) and not is_odd

    def make(
        self, mode: Any, sources: Sequence[Sequence[torch.Tensor]] | None = None
    ) -> list[torch.Tensor]:
        """`sources` has, for each result, the inputs that its gradient reaches."""
        bases: dict[int | None, torch.Tensor] = {}
        results = []
        for number, layout in enumerate(self._layouts):
            is_whole = self._sharers[layout.storage] == 1 and layout.starts_its_storage
            if layout.storage not in bases:
                base = layout.empty(mode) if is_whole else layout.empty_storage(mode)
                if sources is not None and layout.requires_grad:
                    given = sources[number] or [layout.empty(mode).requires_grad_()]
                    base = _Computed.apply([base], *given)
                bases[layout.storage] = base
            base = bases[layout.storage]
            results.append(base if is_whole else base.as_strided(*layout.place))
        return results


class _Layout:
    """A copy, since later ops may change a fake's own."""

    def __init__(self, fake: torch.Tensor) -> None:
        self.dtype, self.device, self.requires_grad = fake.dtype, fake.device, fake.requires_grad
        self.place = tuple(fake.shape), fake.stride(), fake.storage_offset()
        self.storage, self._bytes = storage_of(fake), fake.untyped_storage().nbytes()
        self.starts_its_storage = isinstance(self.place[2], int) and self.place[2] == 0

    def empty(self, mode: Any) -> torch.Tensor:
        return empty_fake(mode, *self.place[:2], like=self)

    def empty_storage(self, mode: Any) -> torch.Tensor:
        return empty_fake(mode, [self._bytes // self.dtype.itemsize], [1], like=self)


class _Computed(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, result: list[torch.Tensor], *_inputs: Any) -> torch.Tensor:
        return result.pop()
