"""Whether a program can be recorded as a CUDA graph, and what a replay must check first."""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from firesteel.compat.private import Operator, OpOverload, schema_of
from firesteel.ir.dtypes import DType
from firesteel.ir.memory import Buffer, View
from firesteel.ir.program import Call, Kernel, Program, Source, symbols_in
from firesteel.schedule.memory_reuse import devices_of, last_uses

# The library calls that never wait for the GPU. Each name also stands for its gradient and its
# in-place form. What a custom op does on the host cannot be known, so none is recorded.
_RECORDABLE = frozenset(
    """
    mm addmm bmm baddbmm mv addmv dot scaled_mm int_mm addmm_activation convolution
    scaled_dot_product_flash_attention scaled_dot_product_efficient_attention
    scaled_dot_product_cudnn_attention flash_attention efficient_attention
    cudnn_batch_norm native_batch_norm native_batch_norm_legit native_batch_norm_legit_functional
    native_group_norm native_layer_norm fused_rms_norm weight_norm_interface
    native_dropout bernoulli rand randn randint rand_like randn_like uniform exponential
    max_pool2d_with_indices avg_pool2d avg_pool3d adaptive_avg_pool2d adaptive_max_pool2d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_nearest_exact2d
    upsample_linear1d upsample_bilinear2d upsample_bicubic2d grid_sampler_2d im2col col2im
    reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
    cumsum cumprod logcumsumexp sort topk searchsorted bucketize linalg_vector_norm foreach_norm
    embedding_dense index_put unsafe_index_put
    index_add index_copy index_select scatter scatter_add gather
    cat copy clone fill zero empty empty_strided empty_like roll flip tril triu
    assert_async assert_scalar assert_tensor_metadata sym_constrain_range_for_size
    """.split()
)


@dataclass(frozen=True)
class Profile:
    """Inputs and outputs are named by position."""

    device: str
    on_gpu: tuple[int, ...]
    on_host: tuple[int, ...]  # numbers and CPU tensors, whose values a recording bakes in
    written: tuple[int, ...]  # the GPU inputs whose memory the program changes
    reshaped: tuple[int, ...]  # the tensors whose sizes or strides can differ between calls
    unguarded: tuple[int, ...]  # the tensors that can be of any kind
    aliases: dict[int, int]  # the outputs that are views of inputs
    launches: int
    scratch_bytes: int
    is_random: bool


def profile_of(program: Program, trusts_inputs: bool) -> Profile | None:
    gpus = devices_of(program) - {"cpu"}
    calls = [step for step in program.steps if isinstance(step, Call)]
    if len(gpus) != 1 or not all(map(_is_recordable, calls)):
        return None
    (device,) = gpus
    changed = [*(k.writes for k in program.kernels), *(call.mutates for call in calls)]
    written = {item.storage for items in changed for item in items}
    given = {*program.inputs, *program.constants}
    if any(item.storage in written and not _is_on_gpu(item) for item in given):
        return None
    inputs = dict(enumerate(program.inputs))
    positions, storages = {item: n for n, item in inputs.items()}, {item.storage for item in given}
    aliases = {}
    for position, output in enumerate(program.outputs):
        if isinstance(output, View) and output.buffer.storage in storages:
            if output.buffer not in positions:
                return None
            aliases[position] = positions[output.buffer]
    tensors = {n: item for n, item in inputs.items() if isinstance(item, Buffer)}
    on_gpu = tuple(n for n, item in tensors.items() if _is_on_gpu(item))
    return Profile(
        device,
        on_gpu,
        on_host=tuple(n for n, item in inputs.items() if not _is_on_gpu(item)),
        written=tuple(n for n in on_gpu if inputs[n].storage in written),
        reshaped=tuple(n for n, item in tensors.items() if not trusts_inputs or symbols_in(item)),
        unguarded=() if trusts_inputs else tuple(tensors),
        aliases=aliases,
        launches=sum(_is_launch(step) for step in program.steps),
        scratch_bytes=_scratch_bytes(program),
        is_random=any(_is_random(call) for call in calls),
    )


def _is_on_gpu(item: Any) -> bool:
    return isinstance(item, Buffer) and item.device != "cpu"


def _is_launch(step: Kernel | Call) -> bool:
    if isinstance(step, Call) and step.origin is None:
        return False
    return any(map(_is_on_gpu, (*step.reads, *step.writes)))


def _is_random(call: Call) -> bool:
    is_seeded = torch.Tag.nondeterministic_seeded in getattr(call.function, "tags", ())
    return is_seeded and "attention" not in str(call.function)


def _is_recordable(call: Call) -> bool:
    function = call.function
    buffers = [item for item in (*call.reads, call.result) if isinstance(item, Buffer)]
    on_gpu = [buffer for buffer in buffers if _is_on_gpu(buffer)]
    if isinstance(function, Source):
        return "storage_offset" not in function.text  # a copy of an input has another
    if not isinstance(function, Operator):
        return not any(map(_is_on_gpu, call.reads))
    if not isinstance(function, OpOverload) or function.namespace != "aten":
        return False
    name = function.overloadpacket.__name__.strip("_").removesuffix("_backward")
    if "attention" in name:
        # Its gradient would look for a recorded call's seed in the wrong memory.
        names = [argument.name for argument in schema_of(function).arguments]
        arguments = dict(zip(names, call.args, strict=False)) | dict(call.kwargs)
        return name in _RECORDABLE and not arguments.get("dropout_p")
    if buffers and not on_gpu:  # host work, which the same inputs make the same
        return not _is_random(call) and all(isinstance(item, Buffer) for item in call.reads)
    if "index_put" in name and any(buffer.dtype in (DType.bool, DType.uint8) for buffer in buffers):
        return False
    return name in _RECORDABLE and on_gpu == buffers


def _scratch_bytes(program: Program) -> int:
    """About the most memory that the program's own buffers take at one time."""
    last, seen = last_uses(program), {*program.inputs, *program.constants}
    changes: Counter[int] = Counter()
    for position, step in enumerate(program.steps):
        for item in step.writes:
            if isinstance(item, Buffer) and item not in seen:
                seen.add(item)
                changes[position] += item.typical_bytes
                changes[last[item] + 1] -= item.typical_bytes
    return max(accumulate(changes[position] for position in sorted(changes)), default=0)
