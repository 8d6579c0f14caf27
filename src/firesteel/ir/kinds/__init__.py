"""The structured kernels: those for which a target has an algorithm, and not only loops."""
