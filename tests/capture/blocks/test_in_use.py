"""Blocks are found through each way in, in real libraries' models, and in distributed ones."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import firesteel
from tests import planting
from tests.capture.blocks.stacks import DEPTH, Stack, inferred, reuses, sample, trained
from tests.marks import one_in
from tests.programs import assert_close, compare


def calls_in(report):
    return [block["calls"] for block in report["blocks_reused"]]


def test_as_a_backend_of_torch_compile():
    model, x = Stack(), sample()
    compiled = torch.compile(model, backend="firesteel")  # A fallback's warning would be an error.
    assert_close(inferred(compiled, x), inferred(model, x))
    assert calls_in(firesteel.report().to_dict()) == [DEPTH]


def test_each_stage_can_be_dumped(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_DUMP", str(tmp_path))
    model, x = Stack(), sample()
    assert_close(inferred(firesteel.compile(model, strict=True), x), inferred(model, x))
    assert calls_in(firesteel.report().to_dict()) == [DEPTH]
    assert list(tmp_path.glob("*/*launcher.py"))


def test_under_the_run_command(tmp_path):
    (script := tmp_path / "job.py").write_text(
        f"import sys; sys.path.append({str(Path(__file__).parents[3])!r})\n"
        "import json, torch, firesteel\n"
        "from tests.capture.blocks.stacks import Stack, inferred, sample\n"
        "model, x = Stack(), sample()\n"
        "torch.testing.assert_close(inferred(torch.compile(model), x), inferred(model, x))\n"
        "print(json.dumps(firesteel.report().to_dict()))\n"
    )
    command = [sys.executable, "-m", "firesteel", "run", "--strict", script]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert report["kernels"] and calls_in(report) == [DEPTH]


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 50}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=DEPTH, **sizes))


@pytest.mark.parametrize(("kind", "graphs"), [("StaticCache", 1), ("DynamicCache", 2)])
def test_a_language_model_with_its_cache(kind, graphs):
    def program(compile):
        model, tokens = llama().eval(), torch.randint(50, (4, 1, 1))
        room = {"max_cache_len": 16} if kind == "StaticCache" else {}
        cache = getattr(sys.modules["transformers"], kind)(config=model.config, **room)
        inferred(model, torch.arange(3)[None], None, None, cache)
        compiled = compile(model)
        return [inferred(compiled, token, None, None, cache).logits for token in tokens]

    reuses(program, [DEPTH] * graphs)


def test_a_language_models_training():
    def program(compile):
        model, tokens = llama(), torch.randint(50, (2, 5))
        compile(lambda: model(tokens, labels=tokens, use_cache=False).loss)().backward()
        return [weight.grad for weight in model.parameters()]

    reuses(program, [DEPTH])


@pytest.mark.parametrize("bucket_megabytes", [0.002, 25])
def test_in_ddps_buckets(mesh, bucket_megabytes):
    plain, x = Stack(), sample().requires_grad_()
    model = DistributedDataParallel(copy.deepcopy(plain), bucket_cap_mb=bucket_megabytes)
    compiled = firesteel.compile(model, strict=True)
    assert_close(trained(model, compiled, x), trained(plain, plain, x))
    assert calls_in(firesteel.report().to_dict()) == [DEPTH]


def test_blocks_that_fsdp_shards_share_their_code(mesh):
    def graphs_of(depth):
        firesteel.reset()
        plain, x = Stack(depth=depth), sample()
        model = copy.deepcopy(plain)
        for part in (*model.blocks, model):
            fully_shard(part, mesh=mesh)
        result, gradients = trained(model, firesteel.compile(model, strict=True), x)
        assert_close((result, [g.full_tensor() for g in gradients]), trained(plain, plain, x))
        return firesteel.report().to_dict()["graphs"]

    assert graphs_of(3) == graphs_of(8) > 0


@pytest.mark.parametrize(
    "stage", one_in(2, ["lowering", "scheduling", "building", "loading", "launching"])
)
def test_a_fault_in_a_block_costs_that_op(monkeypatch, stage):
    def program(compile):
        model = Stack()
        for block in model.blocks:
            block.activation = torch.tanh
        return trained(model, compile(model), sample())

    planting.BY_STAGE[stage](monkeypatch, ["tanh"])
    report, _ = compare(program, faults=[stage])
    assert "aten.tanh.default" in report["fallbacks"][0]["op"]
