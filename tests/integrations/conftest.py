import pytest

import firesteel


@pytest.fixture
def compiles_cleanly():
    """A tool takes no `strict`, so the report must show that all went well."""
    yield
    report = firesteel.report().to_dict()
    assert report["fallbacks"] == []
    assert report["kernels"]
