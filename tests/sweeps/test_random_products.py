import pytest

from firesteel.compat.releases import RELEASE
from firesteel.lowering.cpu_products import FEWEST_LANES
from firesteel.targets.cpu import emitter
from firesteel.targets.cpu.target import CpuTarget
from sweeps import ledger
from sweeps.products.running import run

pytestmark = pytest.mark.skipif(
    CpuTarget.describe("cpu").lanes < FEWEST_LANES,
    reason="this chip leaves products to its library",
)

KINDS = [
    {"PanelContraction"},
    {"WindowContraction"},
    {"WinogradContraction"},
    {"PanelContraction"},
    {"RowContraction"},
    {"RowContraction", "PanelContraction"},
    {"RowContraction"},
    {"RowContraction", "Attention"},
    {"PanelContraction"},
    {"WindowContraction"},
]


@pytest.mark.parametrize("family", range(len(KINDS)))
def test_random_products_give_eagers_results_between_guard_pages(family, monkeypatch):
    kinds, emit = set(), emitter._loops_of
    monkeypatch.setattr(
        emitter, "_loops_of", lambda k, d: kinds.add(type(k).__name__) or emit(k, d)
    )
    for count, seed in enumerate(range(family, 200, len(KINDS)), 1):
        if RELEASE < (2, 10) and seed == 30:  # It is traced with other strides than eager mode's.
            continue
        outcome = run(seed)
        assert outcome.status == ledger.PASSED, f"seed {seed}: {outcome.detail}"
        if count >= 5 and kinds >= KINDS[family]:
            break
    assert kinds >= KINDS[family]
