"""Shrinking a failing graph to a short script."""
