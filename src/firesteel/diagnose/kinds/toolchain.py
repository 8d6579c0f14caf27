"""Failures of the tools around the compiler: Python, C++ compilers, Triton and drivers."""

from firesteel.diagnose.kinds import entry
from firesteel.diagnose.kinds.entry import Kind, Only, Unless

TRITON_VERSIONS = "3.2 for 2.6, 3.3 for 2.7, 3.4 for 2.8, 3.5 for 2.9, 3.6 for 2.10"

KINDS = (
    Kind(
        "triton-absent",
        "environment",
        (
            r"Cannot find a working triton installation",
            r"TritonMissing",
            r"No module named .triton.$",
        ),
        "Inductor needs Triton for GPU kernels, and no working Triton is installed.",
        entry.SETUP,
        (
            Only(
                entry.WINDOWS,
                f"Install the triton-windows that matches your torch ({TRITON_VERSIONS}).",
            ),
            Unless(
                entry.WINDOWS,
                "Reinstall torch from its Linux wheel for your GPU, which brings the matching "
                "Triton.",
            ),
        ),
        firesteel=entry.AVOIDS,
    ),
    Kind(
        "compiler-absent",
        "environment",
        (
            r"Compiler: \S+ is not found",
            r"No working C\+\+ compiler found",
            r"Failed to find C compiler",
            r"InvalidCxxCompiler",
            r"No such file or directory: '\S*\b(g\+\+|gcc|cc|clang\+*|cl|c\+\+)'",
        ),
        "Inductor and Triton call a C or C++ compiler at run time, and none was found.",
        entry.SETUP,
        (
            Only(
                r"(?s)Failed to find C compiler.*system: Windows",
                "Use triton-windows 3.2.0.post13 or later, which brings its own C compiler.",
            ),
            Only(
                entry.WINDOWS,
                "Install Visual Studio's C++ build tools, and start from their x64 developer "
                "prompt.",
            ),
            Only(entry.MACOS, "Run xcode-select --install."),
            Unless(
                entry.NOT_LINUX,
                "Install g++ (apt install g++), or point CXX and CC at an installed compiler.",
            ),
        ),
        firesteel=entry.AVOIDS,
    ),
    Kind(
        "python-headers-absent",
        "environment",
        (
            r"Python\.h'?(: No such file| file not found|' not found)",
            r"Failed to find Python libs",
            r"cannot open file 'python\d+\.lib'",
        ),
        "The generated code is a CPython extension, and this Python lacks its headers or "
        "libraries.",
        entry.SETUP,
        (
            Only(
                entry.WINDOWS,
                "Copy the include and libs folders of the same Python version next to python.exe.",
            ),
            Unless(
                entry.WINDOWS,
                "Install this Python's development package (python3-dev or python3-devel).",
            ),
        ),
        firesteel=entry.AVOIDS,
    ),
    Kind(
        "libcuda-unlinkable",
        "environment",
        (r"cannot find -lcuda\b", r"libcuda\.so cannot found"),
        "Triton links against libcuda.so, and the linker cannot find the driver's library.",
        entry.SETUP,
        (
            "Run ldconfig on the driver's folder, or link libcuda.so to libcuda.so.1 there.",
            "Set TRITON_LIBCUDA_PATH to the folder that holds it.",
        ),
        firesteel=entry.AVOIDS,
    ),
    Kind(
        "triton-mismatched",
        "environment",
        (
            r"cannot import name '\w+' from 'triton",
            r"module 'triton[\w.]*' has no attribute",
            r"No module named 'triton\.",
            r"DLL load failed while importing (libtriton|cuda_utils|__triton_launcher)",
        ),
        "This Triton is broken, or does not fit the package that imports it. Each torch "
        "needs one Triton minor version.",
        entry.SETUP,
        (
            Only(
                r"DLL load",
                "Update the Visual C++ runtime, and delete the Triton and Inductor cache folders.",
            ),
            Only(
                r"triton\.ops",
                "Upgrade the package that imports triton.ops, often bitsandbytes: Triton has "
                "dropped it.",
            ),
            Unless(
                r"triton\.ops",
                f"Install the Triton that your torch was built for ({TRITON_VERSIONS}).",
            ),
        ),
        firesteel=entry.AVOIDS,
    ),
    Kind(
        "assembler-older-than-gpu",
        "environment",
        (r"is not defined for option 'gpu-name'", r"'sm_\d+a?' is not a recognized processor"),
        "The ptxas or LLVM inside Triton is older than this GPU.",
        entry.SETUP,
        (
            "Upgrade torch to a build that supports the GPU.",
            Only(r"ptxas fatal", "Set TRITON_PTXAS_PATH to the ptxas of a newer CUDA toolkit."),
            Only(
                r"ptxas-blackwell",
                "Set TRITON_PTXAS_BLACKWELL_PATH to the ptxas of a newer CUDA toolkit.",
            ),
        ),
    ),
    Kind(
        "driver-older-than-assembler",
        "environment",
        (r"device kernel image is invalid", r"PTX was compiled with an unsupported toolchain"),
        "The kernel was built by a CUDA toolchain that is newer than the driver.",
        entry.SETUP,
        (
            "Update the NVIDIA driver.",
            "Set TRITON_PTXAS_PATH to the ptxas of a toolkit that the driver supports.",
        ),
        ordinary=True,
    ),
    Kind(
        "gpu-too-old",
        "environment",
        (r"too old to be supported by the triton GPU compiler", r"GPUTooOldForTriton"),
        "Triton needs a GPU of compute capability 7.0 or later.",
        entry.LIMIT,
        ("Run uncompiled on this GPU: set TORCHDYNAMO_DISABLE=1.",),
    ),
    Kind(
        "openmp-absent",
        "environment",
        (
            r"omp\.h'?(: No such file| file not found)",
            r"unsupported option '-fopenmp'",
            r"(cannot find|library not found for) -l[gi]?omp",
        ),
        "Inductor's C++ needs OpenMP, which this compiler cannot find.",
        entry.SETUP,
        (
            Only(entry.MACOS, "Run brew install libomp, and set OMP_PREFIX to its folder."),
            Only(
                entry.WINDOWS,
                "Start from Visual Studio's x64 developer prompt, which sets INCLUDE and LIB.",
            ),
            Unless(
                entry.NOT_LINUX,
                "Install the compiler's OpenMP package (libomp-dev for Clang), or use g++.",
            ),
        ),
        firesteel=entry.AVOIDS,
    ),
    Kind(
        "openmp-twice",
        "environment",
        (r"OMP: Error #15",),
        "Two copies of the OpenMP runtime were loaded into one process.",
        entry.SETUP,
        (
            "Install torch and the other numeric packages from one source, so that they share a "
            "runtime.",
            Only(entry.MACOS, "Upgrade torch: some of its older macOS wheels held two copies."),
        ),
    ),
    Kind(
        "compiler-killed",
        "environment",
        (
            r"Killed signal terminated program",
            r"internal compiler error: Killed",
            r"cc1plus: out of memory",
            r"virtual memory exhausted",
            r"(time|size) limit exceeded signal terminated program",
            r"compiler is out of heap space",
        ),
        "The C++ compiler was killed by a resource limit, most often memory, while it built a "
        "kernel.",
        entry.SETUP,
        (
            "Raise the job's memory and other limits (ulimit -a, the container's or the "
            "scheduler's).",
            "Set TORCHINDUCTOR_COMPILE_THREADS=1, so that one compiler runs at a time.",
        ),
        firesteel=entry.AVOIDS,
    ),
    Kind(
        "compiler-too-old",
        "environment",
        (
            r"unrecognized command.line option",
            r"invalid value 'c\+\+\d+'",
            r"bad value .{1,40} for .-m(arch|tune)",
            r"unsupported argument .{1,40} to option",
            r"You need C\+\+\d+ to compile",
            r"too old version of GCC",
        ),
        "The C++ compiler rejects Inductor's options: it is too old, or not the kind expected.",
        entry.SETUP,
        ("Point CXX at a recent g++ or clang++; torch 2.13 needs C++20.",),
        firesteel=entry.AVOIDS,
    ),
    Kind(
        "system-header-absent",
        "environment",
        (
            r"fatal error: '?[\w/.+-]+'?(: No such file or directory| file not found)",
            r"Cannot open include file",
            r"cannot find (-l\S+|crt\w+\.o)",
            r"LNK1(104|181)",
            r"cannot execute .cc1",
        ),
        "The compiler's installation is incomplete: it cannot find a header, a library or a part "
        "of itself.",
        entry.SETUP,
        (
            Only(
                entry.WINDOWS,
                "Start from Visual Studio's x64 developer prompt, with the Windows SDK installed.",
            ),
            Unless(
                entry.WINDOWS,
                "Install the package that holds the missing file, or point CXX at a complete "
                "compiler.",
            ),
        ),
        firesteel=entry.AVOIDS,
        ordinary=True,
    ),
    Kind(
        "libstdcxx-too-old",
        "environment",
        (r"version .(GLIBCXX|CXXABI|GLIBC)_[\d.]+. not found",),
        "The kernel was built against a newer C or C++ runtime than the one that this process "
        "loaded.",
        entry.SETUP,
        (
            Unless(
                r"version .GLIBC_",
                "Update the environment's libstdc++ (libstdcxx-ng in conda), or build with its "
                "own compiler.",
            ),
            "If the cache came from another machine, delete it.",
            Only(r"version .GLIBC_", "Point CXX and CC at this system's own compiler."),
        ),
        firesteel=entry.AVOIDS,
        ordinary=True,
    ),
    Kind(
        "text-encoding",
        "environment",
        (r"codec can't (de|en)code", r"only support MSVC with English language pack"),
        "Inductor cannot read a compiler's output or a template in this language or text encoding.",
        entry.TORCH,
        (
            Only(
                r"utf-8. codec|language pack", "Switch Visual Studio to its English language pack."
            ),
            Unless(r"utf-8. codec|language pack", "Set PYTHONUTF8=1."),
        ),
        firesteel=entry.AVOIDS,
        ordinary=True,
        needs=r"_inductor|triton|InductorError",
    ),
    Kind(
        "python-too-new",
        "environment",
        (
            r"Dynamo is not supported on Python",
            r"torch\.compile is not supported on Python",
            r"Python 3\.\d+\+? not yet supported for torch\.compile",
        ),
        "This torch cannot trace this version of Python.",
        entry.SETUP,
        (
            Unless(
                r"GIL disabled",
                "Upgrade torch (Python 3.12 needs 2.4, and 3.13 needs 2.6) or use an older Python.",
            ),
            Only(
                r"GIL disabled",
                "Use a Python with the GIL, or 3.13.3 or later with a recent torch.",
            ),
        ),
    ),
    Kind(
        "windows-unsupported",
        "environment",
        (r"Windows not yet supported for torch\.compile",),
        "This torch is too old to compile on Windows.",
        entry.SETUP,
        ("Upgrade torch.",),
    ),
    Kind(
        "compiler-does-not-run",
        "environment",
        (
            r"CppCompileError(?s:.*)\nOutput:",
            r"CalledProcessError: Command .{1,300}?(gcc|g\+\+|clang|cc|cl)(\.exe|\.EXE)?'",
        ),
        "The C or C++ compiler failed without finding fault with the generated code.",
        entry.SETUP,
        (
            "Run the logged command by hand, and point CXX and CC at a compiler that works.",
            Only(
                r"CalledProcessError",
                "Check that Python's headers are installed (python3-dev): Triton includes "
                "Python.h.",
            ),
        ),
        firesteel=entry.AVOIDS,
        vague=True,
        ordinary=True,
    ),
)
