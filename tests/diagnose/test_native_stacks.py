import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.diagnose.samples import answer, place

pytest.importorskip("pystack")

WATCH = """
import os, sys
from firesteel.diagnose import stacks
{prelude}
stacks.exit_as(stacks.run_with_stacks([sys.executable, sys.argv[1]], os.environ, full={full}))
"""
NO_CORE = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
# On a busy machine, a job this short could be dead before the watcher has attached.
ONCE_WATCHED = """import os, pathlib, time
for _ in range(1000):
    if "TracerPid:\\t0" not in pathlib.Path("/proc/self/status").read_text():
        break
    time.sleep(0.01)
"""

# Machine code without symbols or unwind tables, as a linked kernel is.
KERNEL = """
import ctypes, threading
import llvmlite.binding as llvm
from firesteel.diagnose import kernel_map
llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
machine = llvm.Target.from_default_triple().create_target_machine(reloc="pic")
module = llvm.parse_assembly('''
define void @spin(ptr %flag) nounwind {
entry:
  br label %loop
loop:
  store volatile i8 1, ptr %flag
  br label %loop
}''')
jit = llvm.create_lljit_compiler()
builder = llvm.JITLibraryBuilder().add_object_img(machine.emit_object(module))
library = builder.export_symbol("spin").link(jit, "kernels")
kernel_map.announce("fused_spin", library["spin"], 64, "/app/model.py", 42)
spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["spin"])
"""
HANG = f"""{KERNEL}
import resource
resource.setrlimit(resource.RLIMIT_CORE, (resource.getrlimit(resource.RLIMIT_CORE)[1],) * 2)
flag = ctypes.c_char()
def tell():
    while flag.value == b"\\0":
        pass
    print("spinning", flush=True)
threading.Thread(target=tell).start()
spin(ctypes.addressof(flag))
"""
KERNEL_LINE = "kernel  fused_spin from /app/model.py:42"


def watch(folder, source, full=False, prelude=""):
    script = folder / "job.py"
    script.write_text(NO_CORE + source)
    command = [sys.executable, "-c", WATCH.format(full=full, prelude=prelude), script]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    _, errors = process.communicate(timeout=300)
    return process.returncode, errors


def stack(*arguments):
    command = [sys.executable, "-m", "firesteel", "stack", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.skipif(not shutil.which("cc"), reason="builds a C library")
def test_segfault_in_a_custom_op_shows_the_c_frame_and_the_users_line(tmp_path):
    (tmp_path / "op.c").write_text("void blur_rows(float *out) { *out = 1; }")
    subprocess.run(
        ["cc", "-g", "-shared", "-fPIC", "op.c", "-o", "op.so"], cwd=tmp_path, check=True
    )
    source = f"""import ctypes, torch, firesteel
@torch.library.custom_op("test::blur", mutates_args=())
def blur(x: torch.Tensor) -> torch.Tensor:
    ctypes.CDLL({str(tmp_path / "op.so")!r}).blur_rows(None)
blur.register_fake(torch.empty_like)
@firesteel.compile(strict=True)
def model(x):
    return blur(x)
model(torch.ones(4))
"""
    status, errors = finish(watch(tmp_path, source))
    assert status == -signal.SIGSEGV
    lines = errors.splitlines()
    assert len(lines) <= 60
    # Python's resource tracker may have its own say afterwards.
    frames = [line for line in lines if line.startswith(("  C/C++", "  Python"))]
    assert frames[-1] == "  C/C++   blur_rows at op.c:1"
    assert "job.py:10 in <module>: model(torch.ones(4))" in errors
    assert "job.py:5 in blur" in errors
    assert "_PyEval" not in errors and "c10::" not in errors
    assert place(answer(errors)) == "job.py:5"


def test_crash_in_a_kernel_names_it_even_under_faulthandler(tmp_path):
    source = f"{KERNEL}import faulthandler\nfaulthandler.enable()\nspin(None)"
    status, errors = finish(watch(tmp_path, source))
    assert status == -signal.SIGSEGV
    assert KERNEL_LINE in errors and "in <module>: spin(None)" in errors


def test_crash_in_a_library_call_shows_the_line_that_it_came_from(tmp_path):
    launcher, places = "pass\nos.abort()", [(1, "/app/model.py", 7), (2, "/app/model.py", 8)]
    source = f"""{ONCE_WATCHED}
from firesteel.diagnose.kernel_map import announce_launcher
exec(compile({launcher!r}, announce_launcher({launcher!r}, {places!r}), "exec"))
"""
    _, errors = finish(watch(tmp_path, source))
    assert "/app/model.py:8 in <compiled>" in errors and "model.py:7 in" not in errors


def test_full_keeps_the_interpreters_frames(tmp_path):
    status, errors = finish(watch(tmp_path, f"{ONCE_WATCHED}os.abort()", full=True))
    assert status == -signal.SIGABRT
    assert "job.py:7 in <module>" in errors and "Py_RunMain" in errors


def test_handled_signals_threads_and_exit_status_pass_through(tmp_path):
    source = """import signal, subprocess, sys, threading, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
subprocess.run(["true"])
threading.Thread(target=print, args=["ready"], kwargs={"flush": True}).start()
time.sleep(300)
"""
    process = watch(tmp_path, source)
    assert process.stdout.readline() == "ready\n"
    process.terminate()
    assert finish(process) == (7, "")


def test_without_pystack_python_stacks_are_given_and_the_reason(tmp_path):
    source = "import ctypes; ctypes.string_at(0)"
    status, errors = finish(watch(tmp_path, source, prelude="sys.modules['pystack'] = None"))
    assert status == -signal.SIGSEGV
    assert 'job.py", line 2' in errors and "pystack is not installed" in errors


@pytest.fixture
def hung(tmp_path):
    (tmp_path / "job.py").write_text(HANG)
    process = subprocess.Popen([sys.executable, "job.py"], cwd=tmp_path, stdout=subprocess.PIPE)
    with process:
        assert process.stdout.readline() == b"spinning\n"
        yield process
        process.kill()


def test_hung_process_shows_its_kernel_and_goes_on(hung):
    assert KERNEL_LINE in stack(hung.pid)
    assert "stopped" not in Path(f"/proc/{hung.pid}/status").read_text()


def test_core_shows_its_kernel(hung, tmp_path):
    os.kill(hung.pid, signal.SIGABRT)
    hung.wait()
    cores = list(tmp_path.glob("core*"))
    if not cores:
        pytest.skip("this system does not write core files into the working folder")
    shown = stack("--core", cores[0])
    cores[0].unlink()
    assert KERNEL_LINE in shown and "job.py:" in shown
