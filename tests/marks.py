"""Keeps `make test` short. `make test-tools` runs what is marked as slow."""

import pytest


def one_in(step, values):
    """Parameters, of which all others are slow."""
    return [
        pytest.param(v, marks=pytest.mark.slow if n % step else ()) for n, v in enumerate(values)
    ]
