"""The private names of torch that rooms without the right to them need."""

from typing import Any

import torch

_bindings: Any = torch._C
_guards = _bindings._dynamo.guards

# These skip the dispatcher, and take a third of the time of their public equivalents.
empty_strided_cpu, empty_strided_cuda = _guards._empty_strided_cpu, _guards._empty_strided_cuda
reinterpret = _guards._reinterpret_tensor  # (tensor, sizes, strides, offset from the tensor's own)
# A build of torch without CUDA lacks these two.
current_cuda_device: Any = getattr(_bindings, "_cuda_getDevice", None)
current_cuda_stream: Any = getattr(_bindings, "_cuda_getCurrentRawStream", None)

count_dispatch_modes = _bindings._len_torch_dispatch_stack
storage_address = _bindings._storage_address  # equal for tensors, real or fake, that share memory
is_zero_tensor = torch.Tensor._is_zerotensor  # autograd's zeros, which have no memory
cpu_has_bfloat16_products = torch.cpu._is_avx512_bf16_supported
Operator, OpOverload = torch._ops.OperatorBase, torch._ops.OpOverload


def schema_of(op: Any) -> Any:
    return getattr(op, "_schema", None)


def cuda_library_settings() -> tuple[Any, ...]:
    """What changes the kernels that cuBLAS and cuDNN pick. Each CUDA graph's replay asks this."""
    return (
        _bindings._get_fp32_precision_getter("cuda", "matmul"),
        _bindings._get_fp32_precision_getter("cuda", "conv"),
        _bindings._get_cudnn_enabled(),
        _bindings._get_cudnn_deterministic(),
        _bindings._get_cublas_allow_fp16_reduced_precision_reduction(),
        _bindings._get_cublas_allow_bf16_reduced_precision_reduction(),
        _bindings._get_cublas_allow_fp16_accumulation(),
    )
