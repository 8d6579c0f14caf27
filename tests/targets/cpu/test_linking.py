import ctypes
import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from firesteel.cache.store import Cache
from firesteel.runtime.builds import Job, build_all
from firesteel.targets.cpu.build import BUILDER, build, toolchain
from firesteel.targets.cpu.builder import Module
from firesteel.targets.cpu.link import link
from tests.targets.cpu.elementwise import FOREIGN, HOST, PLAIN, apply

Answer = ctypes.CFUNCTYPE(ctypes.c_int)


def answering(number):
    return f"define i32 @answer() {{ ret i32 {number} }}"


def test_functions_of_one_name_link_side_by_side_from_many_threads():
    codes = [build(answering(number), HOST) for number in range(8)] * 8
    with ThreadPoolExecutor(4) as threads:
        linked = list(threads.map(lambda code: link(code, "answer", {}), codes))
    assert [Answer(function.address)() for function in linked] == list(range(8)) * 8


def test_imports_are_called_and_a_missing_one_is_an_error():
    source = "declare i32 @ask()\ndefine i32 @answer() { %a = call i32 @ask() ret i32 %a }"
    code, ask = build(source, HOST), Answer(lambda: 42)
    linked = link(code, "answer", {"ask": ctypes.cast(ask, ctypes.c_void_p).value})
    assert Answer(linked.address)() == 42
    with pytest.raises(RuntimeError):
        link(code, "answer", {})


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_code_is_unloaded_with_its_object():
    def is_executable(address):
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
            if start <= address < end:
                return "x" in line.split()[1]
        return False

    linked = link(build(answering(1), HOST), "answer", {})
    address = linked.address
    gc.collect()
    assert is_executable(address)
    del linked
    assert not is_executable(address)


@pytest.mark.parametrize(
    ("name", "reference"),
    [("floor", np.floor), ("ceil", np.ceil), ("trunc", np.trunc), ("roundeven", np.rint)],
)
def test_an_old_chip_rounds_through_the_c_library(name, reference):
    x = np.arange(-3, 3, 0.25, dtype=np.float32)
    ours = apply(lambda value: value.function.intrinsic(name, value), [x], np.float32, chip=PLAIN)
    np.testing.assert_array_equal(ours, reference(x))


def test_a_loop_that_llvm_turns_into_a_fill_links():
    module = Module(HOST.features)
    function = module.define("clear", "void", ["ptr", "i64"], exported=True)
    data, count = function.parameters
    with function.loop(0, count) as at:
        function.store(function.offset(data, "i8", at), function.constant(0, "i8"))
    function.do("ret void")
    linked, array = link(build(str(module), HOST), "clear", {}), np.ones(5, np.int8)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(linked.address)(array.ctypes.data, 3)
    assert array.tolist() == [0, 0, 0, 1, 1]


def test_a_large_frame_on_windows_calls_the_systems_stack_probe():
    module = Module(frozenset())
    function = module.define("deep", "void", [], exported=True)
    function.call("use", "void", 0, function.array("float", 50_000))
    function.do("ret void")
    code = build(str(module), next(chip for chip in FOREIGN if chip.runs_windows))
    assert b"__chkstk" in code and b"inline-asm" not in code


def test_llvms_errors_and_aborts_reach_the_caller_as_text(tmp_path):
    unselectable = "define i32 @f() { %a = call i32 @llvm.nvvm.read.ptx.sreg.tid.x() ret i32 %a }"
    unverifiable = "define i32 @f() { %a = add i32 %a, 1 ret i32 %a }"
    sources = [unselectable, unverifiable, answering(7)]
    jobs = [Job(BUILDER, source, HOST, toolchain()) for source in sources]
    aborted, refused, sound = build_all(jobs, Cache(tmp_path))
    assert "LLVM ERROR: Cannot select" in aborted.error
    assert "may reference their own value" in refused.error
    linked = link(sound.code, "answer", {})
    assert Answer(linked.address)() == 7
