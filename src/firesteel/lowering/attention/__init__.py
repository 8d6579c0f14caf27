"""Attention, however a program spells it, as kernels that store no scores."""
