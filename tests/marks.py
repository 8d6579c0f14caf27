"""Which tests run where. `make test-tools` runs what is marked as slow."""

import pytest

from firesteel.compat.releases import RELEASE


def one_in(step, values):
    """Parameters, of which all others are slow."""
    return [
        pytest.param(v, marks=pytest.mark.slow if n % step else ()) for n, v in enumerate(values)
    ]


def needs(feature):
    return pytest.mark.skipif(not feature.is_on, reason=f"{feature.name} is off with this torch")


def since(*release, lacking):
    """For a test of what an older torch does not have, or cannot trace at all."""
    return pytest.mark.skipif(release > RELEASE, reason=f"this torch lacks {lacking}")
