"""Failures while Dynamo traces the program."""

from firesteel.diagnose.kinds import entry
from firesteel.diagnose.kinds.entry import Kind, Only, Unless

KINDS = (
    Kind(
        "recompile-limit",
        "capture",
        (
            r"(recompile|cache_size)[ _]limit (exceeded|reached|hit)",
            r"hit config\.\w*(recompile|cache_size)_limit",
            r"RecompileLimit(Hit|Exceeded)",
            r"CacheLimitExceeded",
        ),
        "The function was recompiled for changing inputs until it hit the limit; then it fails or"
        " runs eagerly.",
        entry.YOURS,
        (
            Unless(
                r"last reason:(?!.*(size|stride))",
                "Compile with dynamic=True, so that most sizes share one graph.",
            ),
            "Find what changes with TORCH_LOGS=recompiles; pass changing numbers as tensors.",
            Unless(
                r"accumulated_",
                "If the variants are few, raise torch._dynamo.config.recompile_limit "
                "(cache_size_limit in older versions).",
            ),
            Only(
                r"accumulated_",
                "Raise torch._dynamo.config.accumulated_recompile_limit "
                "(accumulated_cache_size_limit in older versions).",
            ),
        ),
    ),
    Kind(
        "recompile-forbidden",
        "capture",
        (r"RecompileError", r"Detected recompile when torch\.compile stance"),
        "An input changed so that a guard failed, and recompiling was set to be an error.",
        entry.YOURS,
        (
            "Keep the inputs alike, or compile with dynamic=True if their sizes vary.",
            "Stop forbidding recompiles (error_on_recompile, or the fail_on_recompile stance).",
        ),
    ),
    Kind(
        "einops-hashes-symbolic-size",
        "capture",
        (r"unhashable type:.{0,20}SymInt",),
        "A second input shape made a size symbolic, and einops before 0.7 hashes shapes for its "
        "cache.",
        "einops's, before version 0.7",
        ("Upgrade einops to 0.7 or later.", entry.STATIC),
        firesteel=entry.CONTAINS,
        needs=r"einops|rearrange",
    ),
    Kind(
        "symbolic-size-needs-int",
        "capture",
        (
            r"unhashable type:.{0,20}Sym(Int|Float)",
            r"on tensor with symbolic sizes/strides",
            r"SymIntArrayRef expected to contain only concrete integers",
            r"'Sym(Int|Float)' object (has no|cannot|is not)",
        ),
        "A changing input shape made a size symbolic, and it reached code that takes only plain "
        "integers.",
        entry.LIMIT,
        (entry.STATIC, entry.EXCLUDE),
        firesteel=entry.CONTAINS,
    ),
    Kind(
        "branch-on-tensor",
        "capture",
        (
            r"Data-dependent (branching|jump)",
            r"Dynamic control flow is not supported",
            r"data dependent control flow",
            r"generic_jump TensorVariable",
        ),
        "An if or a while tests a tensor's value, which cannot be part of a single graph.",
        entry.YOURS,
        (
            "Replace the branch with torch.where or torch.cond.",
            "Drop fullgraph=True, so that the graph can break there.",
        ),
    ),
    Kind(
        "branches-disagree",
        "capture",
        (
            r"When merging two branches' output",
            r"Unmatched output spec from torch\.cond",
            r"Expected (true_fn|carried_inputs|body_fn|init)\w* and .{1,60} to have (the )?same",
        ),
        "The branches of torch.cond, or the steps of a traced loop, return different structures, "
        "dtypes or ranks. Eager mode allows that, and a graph does not.",
        entry.LIMIT,
        ("Make every branch or step return as many tensors, of the same dtypes and ranks.",),
    ),
    Kind(
        "guard-on-data",
        "capture",
        (
            r"Could not guard on data-dependent",
            r"Could not extract specialized integer from data-dependent",
            r"GuardOnDataDependentSymNode",
            r"Consider annotating your code using torch\._check",
        ),
        "A number or a size that is known only from a tensor's data decides what the code does.",
        entry.YOURS,
        (
            "State what is always true with torch._check(...), or write the step without the "
            "decision.",
            entry.EXCLUDE,
        ),
    ),
    Kind(
        "value-leaves-tensor",
        "capture",
        (
            r"Unsupported.{0,30}Tensor\.(item|tolist)",
            r"data.dependent operator",
            r"Data dependent operator",
            r"[Dd]ynamic shape operator",
            r"(DataDependent|DynamicOutputShape)(Output)?Exception",
        ),
        "An op's value or shape depends on tensor data, and Dynamo did not capture it.",
        entry.LIMIT,
        (
            Only(
                r"\bitem\b|tolist|scalar", "Set torch._dynamo.config.capture_scalar_outputs = True."
            ),
            Only(
                r"(?is)\A(?!.*not have a meta kernel).*dynamic.?(shape|output)",
                "Set torch._dynamo.config.capture_dynamic_output_shape_ops = True.",
            ),
            "Drop fullgraph=True, so that the graph can break there.",
        ),
    ),
    Kind(
        "marked-dynamic-but-fixed",
        "capture",
        (r"ConstraintViolationError", r"Constraints violated"),
        "A dimension was marked dynamic, but the code allows it only one size or a narrower range.",
        entry.YOURS,
        (
            "Use torch._dynamo.maybe_mark_dynamic, or do not mark that dimension.",
            "Find the line that fixes the size with TORCH_LOGS=+dynamic.",
        ),
    ),
    Kind(
        "fake-implementation-absent",
        "capture",
        (
            r"no fake impl registered",
            r"no (fake|abstract) impl or Meta kernel",
            r"does not support running with fake tensors",
            r"UnsupportedOperatorException",
            r"unsupported operator: ",
            r"Could not run '[\w:.]+' with arguments from the 'Meta' backend",
        ),
        "An op has no fake implementation, so the shape of its result cannot be traced.",
        "the op's",
        (
            "For a custom op, add one with torch.library.register_fake, or the op's own "
            "register_fake.",
            entry.EXCLUDE,
        ),
    ),
    Kind(
        "extension-reads-fake-tensor",
        "capture",
        (
            r"Cannot access data pointer of Tensor",
            r"data is not allocated yet",
            r"\.numpy\(\) is not supported for tensor subclasses",
        ),
        "Native code read the memory of a fake tensor, which has none while it is being traced.",
        "the extension's",
        ("Wrap the call in torch.library.custom_op, with a fake implementation.", entry.EXCLUDE),
    ),
    Kind(
        "real-tensor-while-tracing",
        None,
        (r"convert all Tensors to FakeTensors first", r"Mixing fake modes"),
        "A real tensor, or one from another trace, reached code that was running on fake tensors.",
        entry.LIMIT,
        (
            "Pass the tensor as an argument instead of keeping it in a global or a cache.",
            entry.EXCLUDE,
        ),
        firesteel=entry.CONTAINS,
    ),
    Kind(
        "out-argument-resized",
        "capture",
        (
            r"out variants with resizing",
            r"Shape mismatch with out=",
            r"out= op was called where",
            r"non-contiguous `out=`",
        ),
        "An out= argument would be resized or is not contiguous, which Dynamo cannot put in a "
        "graph.",
        entry.LIMIT,
        (
            "Drop out= and use the returned tensor.",
            "Drop fullgraph=True, so that the graph can break there.",
        ),
    ),
    Kind(
        "tensor-subclass",
        "capture",
        (
            r"'UserDefinedObjectVariable' object has no attribute 'proxy'",
            r"Unsupported.*(GGUFParameter|GGMLTensor|Params4bit|Int8Params)",
        ),
        "Dynamo cannot trace this tensor subclass, such as a quantised weight.",
        entry.LIMIT,
        ("Upgrade torch to 2.8 or later, and the package that loads the weights.", entry.EXCLUDE),
    ),
    Kind(
        "tracing-a-compiled-function",
        "usage",
        (r"using FX to (symbolically trace|torch\.jit\.trace) a dynamo-optimized",),
        "A compiled function was called while FX or torch.jit was tracing, in this thread or "
        "another.",
        entry.YOURS,
        (
            "Trace the original, uncompiled model.",
            Unless(
                r"jit",
                "If threads are in use, finish the first compiled calls before starting them.",
            ),
        ),
    ),
    Kind(
        "exception-in-traced-code",
        "usage",
        (
            r"Observed exception",
            r"Data-dependent assertion failed",
            r"Observed\w+Error",
            r"[Ff]ailed to find name",
            r"(Name|TorchDynamo)Error: name '",
        ),
        "The traced code raises an exception here, or has an assert on tensor data that "
        "Dynamo cannot trace.",
        entry.YOURS,
        (
            Unless(r"Data-dependent assertion", entry.RUN_EAGER),
            Only(r"Data-dependent assertion", "Remove the assert, or write it with torch._assert."),
        ),
        vague=True,
    ),
    Kind(
        "untraceable-python",
        "capture",
        (r"\bUnsupported: ", r"\bUserError: "),
        "Dynamo cannot trace this Python, and a graph break is not allowed here (fullgraph=True "
        "or export).",
        entry.LIMIT,
        (
            Only(
                r"print|Logger|logging",
                "Move the printing or logging out of the compiled function.",
            ),
            "Drop fullgraph=True, so that the graph can break there.",
            "Move that code out of the compiled function.",
            Only(
                r"transformers[\\/]generation",
                "If generate() turned compiling on by itself, pass disable_compile=True.",
            ),
        ),
        vague=True,
    ),
    Kind(
        "dynamo-bug",
        "capture",
        (r"InternalTorchDynamoError",),
        "Dynamo mishandled a construct in the traced code.",
        entry.TORCH,
        (entry.EXCLUDE, entry.UPGRADE),
        firesteel=entry.CONTAINS,
        vague=True,
    ),
)
