"""A host program is data: it can be read, cut and pickled without a GPU."""

import pickle
from types import SimpleNamespace

import pytest
import torch

from firesteel.ir.host import Allocate, Bind, Check, Free, Launch, LibraryCall, Return, Subprogram
from firesteel.runtime.launcher import Printer
from firesteel.runtime.plan import make_plan
from firesteel.runtime.replay.cutting import cut
from firesteel.runtime.replay.steps import device_of
from firesteel.targets.cuda.graphs.recordable import is_recordable
from tests.lowered import GPU, gpu_programs

NO_CODE = SimpleNamespace(emit=lambda *_: None)


def host_programs(function, *inputs, dynamic=False):
    programs = gpu_programs(function, *inputs, dynamic=dynamic)
    return [
        make_plan(program, {GPU.name: GPU}, {GPU.name: NO_CODE}, trusts_inputs=not number).host
        for number, program in enumerate(programs)
    ]


def segments_of(program):
    recorders = {GPU.name: SimpleNamespace(takes=is_recordable)}
    return cut(program, lambda step: device_of(step, recorders), lambda part, _device: part)


def test_its_steps():
    (program,) = host_programs(lambda x: x.sin().sort().values * 2, torch.ones(5), dynamic=True)
    kinds = [type(step) for step in program.steps if not isinstance(step, Free)]
    assert kinds[:6] == [Bind, Check, Allocate, Launch, LibraryCall, Check]
    (call,) = [step for step in program.steps if isinstance(step, LibraryCall)]
    assert list(call.picks.values()) == [(0,)] and kinds[-2:] == [Launch, Return]


def test_its_sizes_survive_pickling():
    (program,) = host_programs(lambda x: x[::2].t().sin() * len(x), torch.ones(9, 5), dynamic=True)
    assert Printer(pickle.loads(pickle.dumps(program))).source == Printer(program).source


@pytest.mark.parametrize(
    ("middle", "is_recorded"),
    [
        (lambda x: x.logcumsumexp(0) + torch.rand_like(x), True),
        (torch.linalg.inv, False),
        (lambda x: x.index_put([x[0] > 0], x[1]), False),
    ],
)
def test_it_is_cut_around_an_op_that_may_wait_for_the_gpu(middle, is_recorded):
    def function(x):
        return (middle(((x @ x).sin() @ x) + 9 * x) @ x).cos() @ x

    (program,) = host_programs(function, torch.eye(20))
    parts = [step for step in segments_of(program).steps if isinstance(step, Subprogram)]
    assert len(parts) == (1 if is_recorded else 2)


def test_a_backward_pass_is_cut_so_that_saved_tensors_are_freed_as_gradients_are_made():
    def function(x, weights):
        for weight in weights:
            x = (x @ weight).tanh()
        return x

    weights = [torch.zeros(1024, 1024, requires_grad=True) for _ in range(16)]
    forward, backward = host_programs(function, torch.zeros(1024, 1024), weights)
    counts = [len(segments_of(each).work) for each in (forward, backward)]
    assert counts[0] == 1 and 1 < counts[1] < 8


def test_a_program_whose_peak_comes_early_and_that_ends_small_stays_whole():
    def function(x, wide, square):
        x = (x @ wide).tanh() @ wide.t()
        kept = x.repeat(1, 6) @ wide[:, :6144].t() @ wide[:, :6144]
        for _ in range(50):
            x = (x @ square).tanh()
        return x.sum() + (kept @ kept.t()[:, :8]).sum()

    inputs = torch.zeros(2048, 1024), torch.zeros(1024, 8192), torch.zeros(1024, 1024)
    (program,) = host_programs(function, *inputs)
    assert len(segments_of(program).work) == 1
