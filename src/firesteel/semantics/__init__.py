"""Keeping eager's meaning where PyTorch's tracing would change it."""
