"""CUDA graphs, for programs that spend their time on the host, launching small kernels."""
