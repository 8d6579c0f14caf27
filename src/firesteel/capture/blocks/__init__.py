"""Tracing each block of a model once, however often it repeats."""
