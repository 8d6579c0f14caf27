"""Failures while a backend lowers the graph and builds its kernels."""

from firesteel.diagnose.kinds import entry
from firesteel.diagnose.kinds.entry import Kind, Only, Unless

KINDS = (
    Kind(
        "lowering-needs-fixed-sizes",
        "lowering",
        (
            r"CantSplit",
            r"Cannot convert (symbols|expression) to (int|float)",
            r"cannot determine truth value of Relational",
        ),
        "Compiler code could not work out a size, most often because it is symbolic.",
        entry.INDUCTOR,
        (entry.STATIC, entry.UPGRADE, entry.EXCLUDE),
        firesteel=entry.REPLACES,
        ordinary=True,
    ),
    Kind(
        "complex-numbers",
        None,
        (r"KeyError: (torch\.|'\*?)complex\d+", r"must have a last dimension with stride 1"),
        "Inductor generates no code for complex tensors, and its fallback mishandled one.",
        entry.LIMIT,
        ("Write the step with real tensors (cos and sin for a rotary embedding).", entry.EXCLUDE),
        firesteel=entry.REPLACES,
        ordinary=True,
    ),
    Kind(
        "dtype-without-codegen",
        "lowering",
        (r"missing from \S*DTYPE_TO_CPP", r"KeyError: torch\.(float8|float4|uint|bits|q)\w*"),
        "Inductor's code generator in this version has no type for this dtype.",
        entry.LIMIT,
        (
            "Keep the cast to that dtype out of the graph, in a function marked "
            "@torch.compiler.disable.",
            "Upgrade torch.",
        ),
        firesteel=entry.REPLACES,
        ordinary=True,
    ),
    Kind(
        "fp8-needs-newer-gpu",
        "kernel",
        (r"fp8e4nv.{0,40}not supported", r"f8E4M3FN.{0,60}only supported"),
        "Triton cannot read float8_e4m3fn on a GPU below sm_89 (RTX 40), though eager mode "
        "converts it.",
        "Triton's: a limit that eager mode does not have",
        (
            "Store the weights as float8_e5m2, or in 16 bits.",
            "Upgrade torch: 2.13 can read such weights on older GPUs.",
            Only(
                entry.WINDOWS,
                "Use triton-windows 3.5.0.post21 or later (torch 2.9 on), which converts fp8 on "
                "older GPUs.",
            ),
        ),
        firesteel=entry.AVOIDS,
    ),
    Kind(
        "bf16-needs-newer-gpu",
        "kernel",
        (r"requires \.target sm_80 or higher", r"does not support bfloat16 compilation natively"),
        "The kernel uses bfloat16 instructions, which GPUs below sm_80 lack.",
        "Triton's: a limit that eager mode does not have",
        ("Use float16 or float32 on this GPU.",),
        firesteel=entry.AVOIDS,
    ),
    Kind(
        "scalar-call-on-vector",
        "kernel",
        (r"(error|Error)\b.*(Vectorized|VecMask|blendv)",),
        "Inductor mixed up scalar and vector values in the C++ that it wrote. Another GCC "
        "or Clang is unlikely to help.",
        entry.INDUCTOR,
        (
            entry.UPGRADE,
            "Set torch._inductor.config.cpp.simdlen = 1 before compiling, for slower scalar code.",
        ),
        firesteel=entry.AVOIDS,
    ),
    Kind(
        "compiler-crashed",
        "kernel",
        (r"internal compiler error", r"frontend command failed"),
        "The C++ compiler crashed on the generated code.",
        "the C++ compiler's",
        ("Point CXX at another version of the compiler.",),
        firesteel=entry.AVOIDS,
        ordinary=True,
    ),
    Kind(
        "invalid-cpp",
        "kernel",
        (r"\.(cpp|h|hpp)(:\d+){1,2}: error: ", r"\.(cpp|h|hpp)\(\d+(,\d+)?\): error C\d+"),
        "The C++ that Inductor wrote does not compile.",
        "most likely Inductor's, not yours",
        (
            entry.UPGRADE,
            entry.EXCLUDE,
            Only(
                r"\.(h|hpp)[:(][\d:,)]+ error",
                "The error is in a header: if the compiler is old, point CXX at a recent one.",
            ),
        ),
        firesteel=entry.AVOIDS,
        ordinary=True,
    ),
    Kind(
        "tile-too-large",
        "kernel",
        (r"out of resource: ", r"No valid triton configs(?!\. PTXAS)", r"OutOfResources"),
        "A Triton kernel's tiles need more shared memory or registers than this GPU has.",
        entry.LIMIT,
        (
            "Use smaller blocks or fewer stages (kernel_options for flex_attention), or drop "
            "max-autotune.",
            Unless(
                r"flex_(attention|decoding)",
                "To skip oversized matrix tiles, set "
                "TORCHINDUCTOR_MAX_AUTOTUNE_PRUNE_CHOICES_BASED_ON_SHARED_MEM=1.",
            ),
        ),
        firesteel=entry.AVOIDS,
    ),
    Kind(
        "triton-crashed",
        "kernel",
        (r"map::at", r"PassManager::run failed", r"LLVM ERROR"),
        "The GPU compiler failed inside its own code on a generated kernel; no index of yours is "
        "wrong.",
        entry.TRITON,
        (
            "Upgrade torch, with its Triton.",
            "On Turing GPUs (RTX 20, T4), try torch 2.6: its Triton 3.2 is the last to "
            "support them.",
            "Compile a smaller part, such as the network without the sampler or scheduler around "
            "it.",
        ),
        firesteel=entry.AVOIDS,
        needs=r"triton|inductor",
    ),
    Kind(
        "invalid-triton",
        "kernel",
        (
            r"CompilationError",
            r"NameError.{1,10}(tmp|[xyr]|ks)\w* is not defined",
            r"PTXASError",
            r"Internal Triton PTX codegen error",
        ),
        "Triton rejected a kernel. Unless the kernel is your own, Inductor wrote it wrongly.",
        entry.TRITON,
        (entry.UPGRADE, entry.STATIC),
        firesteel=entry.AVOIDS,
        vague=True,
        ordinary=True,
    ),
    Kind(
        "worker-died",
        "kernel",
        (r"BrokenProcessPool", r"compilation subprocess exited unexpectedly"),
        "A compile worker died, by a crash or for lack of memory, and took the pool with it.",
        "the compiler's, or a memory limit's",
        ("Set TORCHINDUCTOR_COMPILE_THREADS=1 to build in one process and see the real error.",),
        firesteel=entry.REPLACES,
        vague=True,
        ordinary=True,
    ),
    Kind(
        "backend-lacks-op",
        "lowering",
        (r"NotImplementedError", r"(?i:no converter|unsupported (op|node)|not supported)"),
        "The backend cannot translate an op of this graph.",
        entry.BACKEND,
        (
            "Keep that op out of the graph, in a function marked @torch.compiler.disable.",
            "Use another backend.",
        ),
        firesteel=entry.CONTAINS,
        needs=r"backend=.(?!inductor|firesteel|(aot_)?eager)|backend failed",
    ),
    Kind(
        "lowering-failed",
        "lowering",
        (r"LoweringException", r"MissingOperatorWith"),
        "Inductor failed while it translated one op of the graph.",
        entry.INDUCTOR,
        (entry.UPGRADE, entry.EXCLUDE),
        firesteel=entry.REPLACES,
        vague=True,
    ),
)
