"""Distributed graphs are kept: DDP's buckets, FSDP's layers, DTensors, collectives."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import register_sharding
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from tests.cache.test_warm_start import start  # noqa: F401


def in_buckets(model, _mesh):
    return DistributedDataParallel(model, bucket_cap_mb=0.1)


def sharded(model, mesh):
    for part in (model[0], model[1], model):
        fully_shard(part, mesh=mesh)
    return model


class Layer(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


@pytest.mark.parametrize("distribute", [in_buckets, sharded])
def test_each_piece_of_a_distributed_model_hits(start, mesh, distribute):  # noqa: F811
    def gradients(model, function):
        function(x).square().sum().backward()
        grads = [weight.grad for weight in model.parameters()]
        return [grad.full_tensor() if isinstance(grad, DTensor) else grad for grad in grads]

    plain, x = nn.Sequential(Layer(200, 200), Layer(200, 200)), torch.randn(3, 200)
    models = [distribute(copy.deepcopy(plain), mesh) for _ in range(2)]
    expected = gradients(plain, plain)
    for model, traces in zip(models, (2, 0), strict=True):
        run = start(model)
        assert_close(gradients(model, run.compiled), expected)
        assert run.counted().traces == traces


def test_a_collective_hits(start, mesh):  # noqa: F811
    def function(x):
        return collectives.all_reduce(x.sin(), "sum", dist.group.WORLD) + 1

    assert [start(function).check(torch.randn(4)).traces for _ in range(2)] == [1, 0]


@pytest.fixture
def traces(start, mesh):  # noqa: F811
    def observe(function, values, placement):
        x = distribute_tensor(values, mesh, [placement])
        result = function(x)
        pairs = [result, *(torch.autograd.grad(result.sum(), x) if x.requires_grad else ())]
        assert all(hash(each.device_mesh) == hash(mesh) for each in pairs)
        return [each.full_tensor() for each in pairs], result.placements

    def run(placement, grad=False):
        values, run = torch.randn(4, 4, requires_grad=grad), start(lambda x: (x @ x).sin())
        ours, eager = (observe(each, values, placement) for each in (run.compiled, run.function))
        assert_close(ours[0], eager[0])
        assert ours[1] == eager[1]
        return run.counted().traces

    return run


@pytest.mark.parametrize("grad", [False, True])
def test_a_dtensor_hits_only_with_its_own_placement(traces, grad):
    assert [traces(each, grad) for each in (Shard(0), Shard(1), Shard(0))] == [1, 1, 0]


def test_a_registered_sharding_misses(traces, monkeypatch):
    assert traces(Shard(0))
    propagator = DTensor._op_dispatcher.sharding_propagator
    for name, table in vars(propagator).items():
        if isinstance(table, dict):
            monkeypatch.setattr(propagator, name, dict(table))
    register_sharding(torch.ops.aten.cos.default)(lambda x: [([Replicate()], [Replicate()])])
    assert traces(Shard(0))
