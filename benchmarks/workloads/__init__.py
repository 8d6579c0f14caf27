"""What is measured. A workload's module is imported only by the process that runs it."""

from dataclasses import dataclass

CPU, GPU, BOTH = ("cpu",), ("cuda",), ("cpu", "cuda")
_FLEX = ("causal", "window", "documents", "alibi", "soft_cap")
_EXPORTED = (
    "bert_base_16 bert_base_128 bert_base_512 vit_base resnet50 efficientnet_b0 vae_decoder".split()
)
_SMALL = ("mobilenet_v1", "mobilenet_v2", "regnet_y_400mf", "minilm_8")


@dataclass(frozen=True)
class Entry:
    module: str  # has a function of the workload's name, from a `Setup` to a `Workload`
    # Whole models ("inference", "training", "decoding"), "block" and "attention" count in means.
    # "host" and "depth" stand alone.
    group: str
    devices: tuple[str, ...] = CPU  # where it runs unasked
    gibibytes: float = 2  # about what one process needs of a GPU
    is_exported: bool = False  # whether ONNX Runtime and OpenVINO can run it
    is_narrow: bool = False  # whether it is in bfloat16 on a CPU too


WORKLOADS = {
    "bias_gelu": Entry("blocks", "block", BOTH),
    "residual_norm": Entry("blocks", "block", BOTH),
    "masked_softmax": Entry("blocks", "block", BOTH),
    "cross_entropy": Entry("blocks", "block", BOTH, 4),
    "rotary": Entry("blocks", "block", BOTH),
    "position_embedding": Entry("blocks", "block", BOTH),
    "adamw": Entry("blocks", "block", BOTH, 3),
    **{f"flex_{name}": Entry("attention", "attention", BOTH, 24) for name in _FLEX},
    **{f"flex_{name}_training": Entry("attention", "attention", GPU, 48) for name in _FLEX},
    "one_kernel": Entry("blocks", "host", BOTH, 1),
    "bert": Entry("language", "inference"),
    "llama": Entry("language", "inference"),
    "llama_decoding": Entry("language", "inference"),
    **{name: Entry("exportable", "inference", is_exported=True) for name in _EXPORTED},
    **{name: Entry("exportable", "inference", (), is_exported=True) for name in _SMALL},
    "smollm_decoding": Entry("exportable", "decoding", is_exported=True),
    "smollm_bfloat16_decoding": Entry("exportable", "decoding", is_narrow=True),
    "smollm_int8_decoding": Entry("exportable", "decoding"),
    "smollm_int4_decoding": Entry("exportable", "decoding"),
    "flux_fp8": Entry("diffusion", "inference", BOTH, 3),
    "pndm_loop": Entry("diffusion", "inference"),
    "sdxl": Entry("sdxl", "inference", GPU, 6),
    "llama_training": Entry("language", "training", CPU, 7),
    "resnet18_training": Entry("vision", "training"),
    "mobilenet_training": Entry("vision", "training"),
    "unet_training": Entry("diffusion", "training"),
    "sdxl_lora_training": Entry("sdxl", "training", GPU, 8),
    "qwen_training": Entry("full_language", "training", GPU, 6),
    "bert_training": Entry("full_language", "training", GPU, 3),
    "llama_1b_decoding": Entry("full_language", "decoding", GPU, 3),
    "llama_1b_int8_decoding": Entry("full_language", "decoding", GPU, 3),
    "llama_1b_growing_cache": Entry("full_language", "decoding", (), 3),
    "llama_8b_decoding": Entry("full_language", "decoding", GPU, 16),
    "llama_8b_int8_decoding": Entry("full_language", "decoding", GPU, 10),
    "llama_1b_int4_decoding": Entry("full_language", "decoding", GPU, 3),
    "llama_8b_int4_decoding": Entry("full_language", "decoding", GPU, 7),
    "llama_4_layers": Entry("language", "depth"),
    "llama_40_layers": Entry("language", "depth"),
    "llama_4_layers_training": Entry("language", "depth"),
    "llama_40_layers_training": Entry("language", "depth"),
    "flux_4_layers": Entry("diffusion", "depth"),
    "flux_40_layers": Entry("diffusion", "depth"),
}
