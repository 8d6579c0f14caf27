"""These need NVRTC, and no GPU."""

import json
import pickle
import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner

from firesteel.cli.main import main
from firesteel.ir.dtypes import DType
from firesteel.ir.kinds.structured import Structured
from firesteel.schedule.batching import batches_of
from firesteel.targets.cuda import nvrtc
from firesteel.targets.cuda.emitter import emit_kernel
from firesteel.targets.cuda.graphs import chores
from firesteel.targets.cuda.launch import Launches
from firesteel.targets.cuda.target import CudaTarget, chip_for, cuda_major
from tests.lowered import GPU, gpu_programs
from tests.marks import since
from tests.models import zoo
from tests.targets.cuda.programs import PROGRAMS

ARCHS = (75, 86, 90, 120)
CHIP = nvrtc.Chip(86, False, cuda_major())  # Plain loops are written alike for all.


@pytest.fixture(autouse=True)
def has_nvrtc():
    try:
        nvrtc.library(cuda_major())
    except nvrtc.CudaUnavailable as error:
        pytest.skip(str(error))


def variants_of(function, *inputs, dynamic=False):
    programs = gpu_programs(function, *inputs, dynamic=dynamic)
    return [
        emit_kernel(kernel, "kernel", CHIP) for program in programs for kernel in program.kernels
    ]


def build_all(sources, archs):
    assert sources
    for source in dict.fromkeys(sources):
        for arch in set(archs).intersection(nvrtc.known_archs(cuda_major())):
            assert nvrtc.build(source, nvrtc.Chip(arch, False, cuda_major())).startswith(b"\x7fELF")


def ptx(source, arch=90):
    return nvrtc.build(source, nvrtc.Chip(arch, True, cuda_major())).decode()


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_schedule_builds_for_each_chip(name):
    function, shapes = PROGRAMS[name]
    inputs = [torch.randn(shape, dtype=torch.bfloat16) for shape in shapes]
    build_all([each.quick.source for each in variants_of(function, *inputs)], ARCHS)


def structured(x, w, q, positions):
    h = F.linear(F.rms_norm(x, [256]), w.to(x.dtype))
    h = (h * torch.cat(h.chunk(2, 1)[::-1], 1).sin()).cumsum(1)
    q = q.index_copy(2, positions, q[:, :, :3] * 2)
    return h, (q @ q.mT).softmax(-1) @ q


@pytest.mark.parametrize(
    ("arch", "instruction"), [(75, "fma.rn"), (86, "mma.sync"), (90, "wgmma"), (120, "mma.sync")]
)
def test_each_kind_of_kernel_builds_for_each_chip(arch, instruction):
    if arch not in nvrtc.known_archs(cuda_major()):
        pytest.skip("this NVRTC is older than the chip")
    x, w, q = (torch.ones(s, dtype=torch.bfloat16) for s in [(2, 256), (300, 256), (1, 2, 70, 40)])
    [program] = gpu_programs(structured, x, w.char(), q, torch.tensor([4, 1, 4]))
    kernels = [each for each in program.kernels if isinstance(each, Structured)]
    assert len({type(each) for each in kernels}) == 4
    chip = nvrtc.Chip(arch, False, cuda_major())
    variants = [emit_kernel(each, "kernel", chip) for each in kernels]
    assert max(each.quick.shared_bytes for each in variants) <= chip.shared_bytes
    build_all([v.source for each in variants for v in (each.quick, each.general())], [arch])
    assert instruction in (
        variants[-1].quick.source if arch == 90 else ptx(variants[-1].quick.source, arch)
    )


@since(2, 7, lacking="a way to trace transformers' outputs without our corrections")
def test_a_training_step_builds():
    model, loss_of = zoo.llama("cpu")
    model.bfloat16()
    sources = [each.quick.source for each in variants_of(lambda: loss_of(model))]
    for turn, arch in enumerate(ARCHS):
        build_all(sources[turn :: len(ARCHS)], [arch])


def test_symbolic_sizes_are_checked_at_launch_and_have_a_general_variant():
    x = torch.randn(48, 64, dtype=torch.float16)
    (variants,) = variants_of(lambda x: x.softmax(-1), x, dynamic=True)

    def suits(*sizes):
        launches = Launches(variants, "QQ" + "q" * len(sizes), lambda variant: variant)
        return next(launches.starts([(0, 0, *sizes)])).function is variants.quick

    assert [suits(80, 80), suits(81, 81), suits(1 << 16, 1 << 16)] == [True, False, False]
    general = pickle.loads(pickle.dumps(variants)).general()  # as after a restart
    assert general.source == variants.general().source
    assert not (general.short or general.multiples or general.aligned)
    build_all([variants.quick.source, general.source], [86])


@pytest.mark.parametrize(
    "name", ["broadcast", "interleaved", "block_rows", "windows_last", "channels_last"]
)
def test_tensors_move_sixteen_bytes_at_a_time(name):
    function, shapes = PROGRAMS[name]
    inputs = [torch.randn(shape, dtype=torch.bfloat16) for shape in shapes]
    text = ptx(variants_of(function, *inputs)[0].quick.source)
    loads = re.findall(r"ld\.global(?:\.nc)?\.(\w+)", text)
    pivots = ["u16"] if name == "block_rows" else []  # its variance reads one element a row
    assert "v4" in loads and [width for width in loads if width != "v4"] == pivots
    assert re.search(r"st\.global\S*\.v4", text)
    assert ".local" not in text


def test_fp8_is_converted_by_the_chips_that_can():
    weight = torch.zeros(64, 64).to(torch.float8_e4m3fn)
    (variants,) = variants_of(lambda w: w.bfloat16(), weight)
    assert ["e4m3x2" in ptx(variants.quick.source, arch) for arch in (86, 89)] == [False, True]


def test_ops_over_lists_share_launches_in_dependency_order():
    def update(weights, gradients):
        torch._foreach_mul_(gradients, 0.5)
        torch._foreach_add_(weights, gradients)

    lists = [[torch.randn(n) for n in (8, 3, 64, 5, 16, 7)] for _ in range(2)]
    (program,) = gpu_programs(update, *lists)
    batches = batches_of(program, {GPU.name: GPU})
    groups = {tuple(k.typical_points for k in batches[each].members) for each in program.kernels}
    assert groups == {(8, 64, 16), (3, 5, 7)}
    template = batches[program.kernels[0]].template
    build_all([emit_kernel(template, "kernel", CHIP, is_batch=True).quick.source], ARCHS)


def test_the_kernels_that_copy_and_fill_for_a_recording_build():
    fills = [chores.fill_kernel(GPU.name, width) for width in (1, 2, 4)]
    variants = [
        emit_kernel(each, "kernel", CHIP) for each in (chores.copy_kernel(GPU.name), *fills)
    ]
    store = emit_kernel(chores.store_kernel(GPU.name), "kernel", CHIP, is_batch=True).quick
    build_all(
        [store.source, *(v.source for each in variants for v in (each.quick, each.general()))], [86]
    )


def test_the_chip_that_is_built_for():
    newest = nvrtc.known_archs(cuda_major())[-1]
    chips = [chip_for(90, None), chip_for(90, "8.6"), chip_for(990, None)]
    assert [(c.arch, c.is_ptx) for c in chips] == [(90, False), (86, True), (newest, True)]
    with pytest.raises(ValueError, match="newer than this GPU"):
        chip_for(86, "90")
    with pytest.raises(ValueError, match="'ampere' is not a chip"):
        chip_for(86, "ampere")


def test_a_missing_nvrtc_names_the_command_that_mends_it():
    with pytest.raises(nvrtc.CudaUnavailable, match=r"NVRTC 99.*pip install nvidia-cuda-nvrtc$"):
        nvrtc.library(99)


def test_doctor_builds_for_chips_and_fails_if_one_does():
    result = CliRunner().invoke(main, ["doctor", "--json", "--cuda-arch", "75,sm_90,42"])
    state = json.loads(result.output)
    assert result.exit_code == 1
    assert state["cuda_archs"] == {"sm_75": True, "sm_90": True, "sm_42": False}
    assert CliRunner().invoke(main, ["doctor", "--cuda-arch", "86,;"]).exit_code == 2


def test_a_float64_that_is_rounded_once_builds(monkeypatch):
    monkeypatch.setattr("firesteel.targets.cuda.operations.float64_rounds_once", lambda: True)
    [variants] = variants_of(lambda x: x.bfloat16(), torch.randn(64, dtype=torch.float64))
    assert "to_odd_float32" in variants.quick.source
    build_all([variants.quick.source], ARCHS)


def test_nvrtc_keeps_no_cache_of_its_own(monkeypatch):
    """It would start the driver for that, in every worker."""
    library, seen = nvrtc.library(cuda_major()), []
    compile_program = library.nvrtcCompileProgram
    monkeypatch.setattr(
        library, "nvrtcCompileProgram", lambda *a: seen.extend(a[2]) or compile_program(*a)
    )
    build_all(['extern "C" __global__ void kernel() {}'], [86])
    assert (b"--no-cache" in seen) == (nvrtc.version(cuda_major()) >= (12, 9))


@pytest.mark.parametrize(("asked", "has_units"), [("", True), ("86", True), ("75", False)])
def test_lowering_plans_for_the_chip_that_was_asked_for(asked, has_units, monkeypatch):
    card = SimpleNamespace(multi_processor_count=132, max_threads_per_multi_processor=2048)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _name: card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _name: (9, 0))
    monkeypatch.setenv("FIRESTEEL_CUDA_ARCH", asked)
    assert (DType.bfloat16 in CudaTarget.describe("cuda:0").matrix_units) == has_units
