import warnings

import pytest
from torch.nn.attention import flex_attention


@pytest.fixture(autouse=True)
def flex_anywhere(monkeypatch):
    """Torch refuses gradients on a CPU, only for want of a kernel. Eager mode warns of its own."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
