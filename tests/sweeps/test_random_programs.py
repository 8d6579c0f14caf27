import pytest

from sweeps import chips, ledger
from sweeps.programs.generator import generate
from sweeps.programs.running import case_of, run
from tests.marks import since

# Eager mode refuses four of the first seeds, and two are only views and library calls.
SEEDS = sorted(set(range(1, 48)) - {3, 17, 26, 32, 39, 40, 44})
SEEDS += [572, 995, 1175, 1586, 4208, 4793]  # These have found faults.
SEEDS += [10_000, 10_001, 10_002, 10_003, 10_006, 10_007, 10_010, 10_019, 10_024]  # with themes
CONTAINED = {"cpu": (7, 995), "cuda": (995,)}  # torch's tracing fails on these
MARKS = {995: pytest.mark.no_kernels("`firesteel.compile` leaves all of it to eager mode")}
MARKS |= dict.fromkeys((35, 38), since(2, 9, lacking="eager mode's strides when it traces this"))


@pytest.mark.parametrize("seed", [pytest.param(n, marks=MARKS.get(n, ())) for n in SEEDS])
def test_a_random_program_gives_eagers_results(seed, device):
    outcome = run(seed, device)
    expected = ledger.CONTAINED if seed in CONTAINED[device] else ledger.PASSED
    assert (outcome.status, outcome.kernels > 0) == (expected, True), (
        f"{outcome}\n{case_of(seed)[0]}"
    )


def test_these_seeds_reach_every_way_of_running():
    setups = [case_of(seed)[1] for seed in SEEDS]
    assert {setup.vectors for setup in setups} == set(chips.VECTORS)
    for choice in ("symbolic", "public", "warm", "cross_builds"):
        assert {getattr(setup, choice) for setup in setups} >= {True, False}


def test_a_seed_names_one_program():
    assert generate(5) == generate(5) != generate(6)
