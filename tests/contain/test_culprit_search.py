import pytest

from firesteel.contain.search import first_culprit, smallest_failures


@pytest.mark.parametrize("culprit", [0, 1, 250, 499])
def test_first_culprit_takes_few_attempts(culprit):
    attempts = []

    def fails(prefix):
        attempts.append(prefix)
        return culprit in prefix

    assert first_culprit(range(500), fails) == culprit
    assert len(attempts) <= 9


@pytest.mark.parametrize(
    ("faults", "expected"),
    [([{7}, {40}], [range(7, 8), range(40, 41)]), ([{30, 34}], [range(30, 35)])],
)
def test_each_fault_is_narrowed_to_the_items_that_it_needs(faults, expected):
    def attempt(span):
        return ValueError() if any(fault <= set(span) for fault in faults) else None

    assert [each.span for each in smallest_failures(range(64), ValueError(), attempt)] == expected
