"""Failures in AOTAutograd: functionalization and the backward pass."""

from firesteel.diagnose.kinds import entry
from firesteel.diagnose.kinds.entry import Kind, Only, Unless

KINDS = (
    Kind(
        "double-backward",
        "autograd",
        (r"does not currently support double backward",),
        "The program differentiates through a compiled backward (create_graph=True), which is not"
        " differentiable.",
        entry.LIMIT,
        (
            "Run the part that needs second derivatives, such as a gradient penalty, on the "
            "uncompiled module.",
        ),
        firesteel=entry.CONTAINS,
    ),
    Kind(
        "forward-mode-ad",
        "autograd",
        (r"must implement the jvp function",),
        "Forward-mode AD reached an autograd.Function without a jvp; a compiled graph is one.",
        entry.LIMIT,
        (
            "Run the part that takes dual tensors on the uncompiled module.",
            "If the Function is your own, give it a jvp method.",
        ),
        ordinary=True,
    ),
    Kind(
        "compiled-autograd-node",
        "autograd",
        (
            r"(apply_with_saved|compiled_args) not implemented",
            "not implemented for compiled autograd",
        ),
        "Compiled autograd met a C++ backward node that it cannot trace.",
        entry.LIMIT,
        ("Run this backward without compiled autograd.",),
    ),
    Kind(
        "donated-buffers",
        "autograd",
        (r"non-empty donated buffers",),
        "The compiled backward reuses its saved tensors, so it cannot run with retain_graph or "
        "create_graph.",
        entry.LIMIT,
        ("Set torch._functorch.config.donated_buffer = False before compiling.",),
        firesteel="Use firesteel.compile in place of torch.compile: it allows retain_graph=True.",
    ),
    Kind(
        "autograd-formula-absent",
        "autograd",
        (r"no autograd formula was registered", r"derivative for .{1,80} is not implemented"),
        "An op has no backward formula, and the backward is traced as soon as an input needs a "
        "gradient.",
        "the op's",
        (
            Unless(
                r"derivative for",
                "Register a backward with torch.library.register_autograd, or the op's own "
                "register_autograd.",
            ),
            "If no gradient is needed, run under torch.no_grad() or detach the op's inputs.",
            Only(r"derivative for", "Otherwise write the step with ops that have a backward."),
        ),
        ordinary=True,
    ),
    Kind(
        "checkpoint-replay-differs",
        "autograd",
        (r"CheckpointError", r"A different number of tensors was saved"),
        "The replay of a checkpointed region differed from its forward, most likely "
        "because it picked another compiled graph.",
        entry.LIMIT,
        (
            "Mark varying sizes with torch._dynamo.mark_dynamic before the first call.",
            "On torch 2.10 or later, call torch._C._dynamo.eval_frame._set_lru_cache(False).",
            "Compile around the checkpoint call instead of inside it.",
        ),
        firesteel=(
            "Use firesteel.compile in place of torch.compile: it replays the graph that ran first."
        ),
        ordinary=True,
    ),
    Kind(
        "ddp-splitting",
        None,
        (r"DDPOptimizer backend: Found a higher order op",),
        "Dynamo's graph splitter for DistributedDataParallel cannot handle this graph.",
        entry.LIMIT,
        ("Set torch._dynamo.config.optimize_ddp = False; communication then overlaps less.",),
    ),
    Kind(
        "resize-in-functionalization",
        "autograd",
        (r"resize_(?s:.{0,600}?)functionalization(?s:.{0,600}?)resize_",),
        "A tensor was resized in place (out= does that) during functionalization, and resize_ "
        "reached a real device kernel with a tensor that has no data.",
        "PyTorch's or the device backend's, not yours",
        (Only(r"\(out=\)", "Drop out= and use the returned tensor."), entry.EXCLUDE),
        firesteel=entry.CONTAINS,
    ),
    Kind(
        "mutation-not-functional",
        "autograd",
        (
            r"input mutations on views with different dtypes",
            r"isFunctionalTensor",
            r"aliased inputs? (that|which) (are|is) mutated",
            r"Encountered aliased inputs that are mutated",
            r"graph input that (requires grad|had its metadata)",
            r"cannot resize variables that require grad",
            r"Found a custom \(non-ATen\) operator whose output has alias",
        ),
        "A mutation, a resize or a pair of aliased inputs cannot be expressed in a graph without "
        "side effects.",
        entry.LIMIT,
        (
            "Use the form of the op that returns a new tensor, or clone the input first.",
            Only(
                r"cannot resize variables",
                "Even eager mode cannot resize a tensor that needs a gradient: detach it first.",
            ),
            entry.EXCLUDE,
        ),
        firesteel=entry.CONTAINS,
    ),
    Kind(
        "inference-mode",
        None,
        (
            r"Inference tensors (do not track version counter|cannot be saved for backward)",
            r"Cannot set version_counter for inference tensor",
            r"Inplace update to inference tensor",
        ),
        "Tensors made under torch.inference_mode() lack the version counter that tracing "
        "and autograd read.",
        "PyTorch's, unless eager mode fails too",
        (
            "Use torch.no_grad() in place of torch.inference_mode().",
            Only(
                r"saved for backward|Inplace update",
                "Clone the tensor outside inference mode, and use the clone.",
            ),
        ),
        ordinary=True,
    ),
    Kind(
        "saved-tensor-modified",
        "autograd",
        (r"modified by an inplace operation", r"is a view and is being modified inplace"),
        "A tensor that the backward needs was changed in place.",
        "the program's, unless it works in eager mode",
        ("Use the out-of-place op there, or clone the tensor before changing it.",),
        ordinary=True,
    ),
    Kind(
        "backward-twice",
        "autograd",
        (r"backward through the graph a second time",),
        "The backward ran twice over one forward, after its saved tensors were freed.",
        entry.YOURS,
        (
            "Detach state that is carried between steps, or pass retain_graph=True to the first "
            "backward.",
        ),
        ordinary=True,
    ),
)
