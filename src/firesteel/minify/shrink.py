"""The search for a smaller case that fails the same way."""

from collections.abc import Callable
from dataclasses import replace

from firesteel.contain.search import smallest_failures
from firesteel.minify.case import Case
from firesteel.minify.sizes import narrower_cases, sizes_of, smaller_cases


class Shrinker:
    """`best` always fails, so the search can be stopped at any moment."""

    def __init__(
        self, case: Case, fails: Callable[[Case], bool], on_progress: Callable[[Case], None]
    ) -> None:
        self.best, self._fails, self._on_progress = case, fails, on_progress
        self._verdicts = {case: True}

    def shrink(self, values_may_matter: bool) -> None:
        if values_may_matter or not self._try(self.best.with_tensors(None, stored=False)):
            # A step that is cut out leaves its real values behind for the others.
            self.best = self.best.with_tensors(None, stored=True)
        self._halve()
        before = None
        while self.best != before:
            before = self.best
            self._drop_steps()
            self._drop_surroundings()
            self._drop_values()
        self._shrink_sizes()

    def _try(self, case: Case) -> bool:
        if case not in self._verdicts:
            self._verdicts[case] = bool(case.steps) and self._fails(case)
        if self._verdicts[case] and case != self.best:
            self.best = case
            self._on_progress(case)
        return self._verdicts[case]

    def _halve(self) -> None:
        whole, failed = self.best, Exception()

        def attempt(span: range) -> Exception | None:
            # Where neither half fails, `_drop_steps` gets on with far fewer long trials.
            if len(span) > (len(self.best.steps) + 1) // 2:
                return None
            return failed if self._try(whole.keeping(whole.steps[i] for i in span)) else None

        next(smallest_failures(range(len(whole.steps)), failed, attempt))

    def _drop_steps(self) -> None:
        """The ops that a fault needs may lie far apart, so drop ever shorter runs between them."""
        length = len(self.best.steps)
        while length > 1:
            length = (length + 1) // 2
            start = 0
            while start < len(steps := self.best.steps):
                fewer = self.best.keeping(steps[:start] + steps[start + length :])
                if len(fewer.steps) == len(steps) or not self._try(fewer):
                    start += length

    def _drop_surroundings(self) -> None:
        self._try(replace(self.best.with_tensors(None, requires_grad=False), backward=False))
        self._try(replace(self.best, backward=False))
        for field in ("contexts", "settings", "arguments"):
            for line in getattr(self.best, field):
                others = tuple(other for other in getattr(self.best, field) if other != line)
                self._try(replace(self.best, **{field: others}))  # type: ignore[arg-type]

    def _drop_values(self) -> None:
        if self.best.stored and not self._try(self.best.with_tensors(None, stored=False)):
            for name in self.best.stored:
                self._try(self.best.with_tensors([name], stored=False))

    def _shrink_sizes(self) -> None:
        for size in sizes_of(self.best):
            if size in sizes_of(self.best):
                any(self._try(case) for case in smaller_cases(self.best, size))
        for name, spec in self.best.tensors.items():
            for dim in range(len(spec.shape)):
                any(self._try(case) for case in narrower_cases(self.best, name, dim))
