"""The ways in: `compile`, the backend entry point and the compiled module."""
