from dataclasses import replace

import pytest

from firesteel.lowering import cpu_products
from firesteel.targets.cpu.target import CpuTarget


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def at_every_size(monkeypatch):
    """Every product is generated, as on a chip without units for bfloat16."""
    device = replace(CpuTarget.describe("cpu"), matrix_units=frozenset())
    if device.lanes < cpu_products.FEWEST_LANES:
        pytest.skip("this chip leaves matrix products to its library")
    monkeypatch.setattr(CpuTarget, "describe", staticmethod(lambda name: device))
    monkeypatch.setattr(cpu_products, "SMALLEST_WEIGHT", 0)
