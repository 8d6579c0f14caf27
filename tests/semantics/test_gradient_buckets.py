"""Under DDP a graph is cut at the buckets, so that gradients are sent while others are computed."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.programs import compare


@pytest.fixture
def one_rank(tmp_path):
    dist.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(200, 200) for _ in range(4))

    def forward(self, x):
        rows = x.size(0)
        for layer in self.layers:
            x = layer(x).tanh().view(rows * 2, 100).flip(0).view(rows, 200)
        return x.sum() / rows


def test_small_buckets_at_changing_sizes(one_rank):
    def program(compile):
        model = Layers()
        compiled = compile(DistributedDataParallel(model, bucket_cap_mb=0.3))
        for rows in (3, 5, 6):
            compiled(torch.randn(rows, 200)).backward()
        return [weight.grad for weight in model.parameters()]

    report, _ = compare(program, rules=["gradient_bucket"], needs=["skip_ddp_splitter"])
    assert report["graphs"] == 8  # two buckets, forward and backward, static and symbolic
