"""The nodes in the real ComfyUI. `make test-comfyui COMFYUI=folder` runs this, in its Python."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("COMFYUI" not in os.environ, reason="needs a checkout of ComfyUI"),
]
HERE = Path(__file__).parent
LORAS = {  # the rank, and the layers with their widths
    "first": (2, {"double_blocks.0.img_attn.qkv": (192, 64), "single_blocks.1.linear2": (64, 320)}),
    "second": (4, {"double_blocks.1.txt_mlp.0": (256, 64), "img_in": (64, 64)}),
}
TEXT_FOR_A_NODE = b"\0\0\0\3"


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path / "cache"))
    for name, folder in [("ours", "../../../integrations/comfyui"), ("tiny", "tiny_flux")]:
        shutil.copytree(HERE / folder, tmp_path / "custom_nodes" / name)
    (tmp_path / "models" / "loras").mkdir(parents=True)
    for name, (rank, layers) in LORAS.items():
        state = {}
        for layer, (rows, columns) in layers.items():
            state[f"diffusion_model.{layer}.lora_up.weight"] = torch.randn(rows, rank) * 0.2
            state[f"diffusion_model.{layer}.lora_down.weight"] = torch.randn(rank, columns) * 0.2
        save_file(state, tmp_path / "models" / "loras" / f"{name}.safetensors")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, Path(os.environ["COMFYUI"], "main.py"), "--cpu", "--port", str(port)]
    command += ["--listen", "127.0.0.1", "--base-directory", tmp_path, "--disable-api-nodes"]
    with subprocess.Popen([*command, "--database-url", "sqlite:///:memory:"]) as process:
        try:
            while process.poll() is None and not is_listening(port):
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def workflow(path, weights, is_compiled, lora, size, share):
    def node(kind, **inputs):
        return {"class_type": kind, "inputs": inputs}

    model, vae = (
        (["compiled", 0], ["compiled_vae", 0]) if is_compiled else (["flux", 0], ["vae", 0])
    )
    nodes = {
        "flux": node("tiny_flux", weights=weights),
        "vae": node("tiny_vae"),
        "compiled": node("FiresteelCompileModel", model=["flux", 0]),
        "compiled_vae": node("FiresteelCompileVAE", vae=["vae", 0]),
        "prompt": node("tiny_prompt"),
        "empty": node("EmptySD3LatentImage", width=size[0], height=size[1], batch_size=1),
    }
    if lora:
        name = f"{lora}.safetensors"
        nodes["lora"] = node("LoraLoaderModelOnly", model=model, lora_name=name, strength_model=1.0)
    nodes["loaded"] = node("keep_share", model=["lora", 0] if lora else model, share=share)
    given = {"model": ["loaded", 0], "positive": ["prompt", 0], "negative": ["prompt", 0]}
    given |= {"seed": 1, "steps": 3, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}
    nodes["sample"] = node("KSampler", latent_image=["empty", 0], denoise=1.0, **given)
    nodes["decode"] = node("VAEDecode", samples=["sample", 0], vae=vae)
    results = {"latent": ["sample", 0], "image": ["decode", 0], "model": ["loaded", 0]}
    return nodes | {"keep": node("keep_results", path=str(path), **results)}


async def run(server, nodes):
    """Gives the texts that were shown on nodes."""
    import aiohttp

    texts = []
    async with aiohttp.ClientSession() as web, web.ws_connect(f"{server}/ws?clientId=t") as news:
        async with web.post(f"{server}/prompt", json={"prompt": nodes, "client_id": "t"}) as reply:
            assert reply.ok, await reply.text()
        async for message in news:
            if isinstance(message.data, bytes):
                texts += [message.data[8:].decode()] * message.data.startswith(TEXT_FOR_A_NODE)
                continue
            event = json.loads(message.data)
            assert event["type"] != "execution_error", "".join(event["data"]["traceback"])
            if event["type"] == "execution_success":
                return texts


@pytest.mark.parametrize("weights", ["plain", "fp8", "quantised"])
def test_loras_sizes_and_offloading_give_eagers_latents(server, tmp_path, weights):
    def compare(*case):
        outcomes, path = [], tmp_path / "results.pt"
        for is_compiled in (False, True):
            texts = asyncio.run(run(server, workflow(path, weights, is_compiled, *case)))
            outcomes.append(torch.load(path))
        (latent, image, _, _), (*actual, report, is_offloaded) = outcomes
        torch.testing.assert_close(actual, [latent, image], rtol=1e-4, atol=1e-4)
        report = json.loads(report)
        assert (report["fallbacks"], report["graph_breaks"]) == ([], [])
        assert is_offloaded == (case[2] < 1)
        return latent, report, texts

    plain, first, texts = compare(None, (64, 96), 1.0)
    assert first["kernels"] and first["graphs"] == 2
    assert "compiledcompiling Flux" in texts[0] and "compiled_vaecompiled in" in texts[-1]
    for size, graphs in [((64, 96), 2), ((128, 112), 4), ((160, 80), 4)]:
        for lora, share in [("first", 1.0), ("second", 1.0), ("first", 0.5), ("second", 0.2)]:
            latent, report, _ = compare(lora, size, share)
            assert report["graphs"] == graphs, report["recompiles"]
            assert latent.shape != plain.shape or not latent.allclose(plain, atol=1e-2)
