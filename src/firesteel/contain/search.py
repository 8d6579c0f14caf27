"""Finding which of many ops makes a compiler fail."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


def first_culprit(items: Sequence[T], fails: Callable[[Sequence[T]], bool]) -> T:
    """The last item of the shortest prefix that fails. All the items together must fail."""
    passing, failing = 0, len(items)
    while failing - passing > 1:
        middle = (passing + failing) // 2
        if fails(items[:middle]):
            failing = middle
        else:
            passing = middle
    return items[failing - 1]


@dataclass(frozen=True)
class FailingSpan:
    """A run of items that fails although neither of its halves does."""

    span: range
    error: Exception


def smallest_failures(
    span: range, error: Exception, attempt: Callable[[range], Exception | None]
) -> Iterator[FailingSpan]:
    """Halve `span`, which failed with `error`, down to each of its faults, in order.

    A part that works is never looked into, so all the successful attempts together cover the
    span at most once. That matters when an attempt is a slow compile.
    """
    explained = False
    if len(span) > 1:
        middle = len(span) // 2
        for half in (span[:middle], span[middle:]):
            if (half_error := attempt(half)) is not None:
                explained = True
                yield from smallest_failures(half, half_error, attempt)
    if not explained:
        yield _narrowed(FailingSpan(span, error), attempt)


def _narrowed(failure: FailingSpan, attempt: Callable[[range], Exception | None]) -> FailingSpan:
    """Trim both ends of a failure that needs several items together."""
    span = failure.span
    if len(span) <= 2:
        return failure
    last = first_culprit(span, lambda kept: attempt(span[: len(kept)]) is not None)
    span = range(span.start, last + 1)
    first = first_culprit(span[::-1], lambda kept: attempt(span[-len(kept) :]) is not None)
    return FailingSpan(range(first, span.stop), failure.error)
