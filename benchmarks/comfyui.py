"""Time ComfyUI's FLUX and VAE without a node, with Inductor, and with Firesteel's nodes.

Run it in ComfyUI's own environment. FOLDER is ComfyUI's, and FLAGS are passed to it. With `--cpu`
the models are tiny, which only shows that this runs.
"""

import importlib
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from benchmarks.table import duration, markdown_table

SIZES = (1024, 1024), (512, 640)
STEPS, TURNS = 20, 5


def _start(folder: Path, flags: tuple[str, ...]) -> None:
    """As ComfyUI's `main.py` does: it chooses the allocator before torch is imported."""
    sys.path += [str(folder), str(Path(__file__).parents[1] / "tests/integrations/comfyui")]
    sys.argv[1:] = flags
    importlib.import_module("comfy.options").enable_args_parsing()
    importlib.import_module("cuda_malloc")


def _row(name: str, runs: dict[str, Callable[[], Any]], steps: int) -> list[str]:
    """Each run ends by copying its result to the host, and so waits for the GPU."""
    import torch

    torch.compiler.reset()  # Or one compiler's sizes would make the other's dynamic.
    results = {key: run().float() for key, run in runs.items()}
    turns: dict[str, list[float]] = {key: [] for key in runs}
    for _ in range(TURNS):
        for key, run in runs.items():
            run()  # ComfyUI loads a model again after one of its clones.
            start = time.perf_counter()
            run()
            turns[key].append((time.perf_counter() - start) / steps)
    eager, inductor, ours = (statistics.median(each) for each in turns.values())
    expected = results.pop("eager")
    errors = [f"{(each - expected).norm() / expected.norm():.1e}" for each in results.values()]
    times = map(duration, (eager, inductor, ours))
    return [name, *times, f"{eager / ours:.2f}x", f"{inductor / ours:.2f}x", " and ".join(errors)]


def _rows() -> list[list[str]]:
    import comfy.model_management as memory
    import comfy.model_patcher
    import comfy.sample
    import tiny_flux
    import torch
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    from integrations.comfyui.nodes import CompileModel, CompileVae

    device = memory.get_torch_device()
    is_tiny = device.type == "cpu"
    flux = tiny_flux.flux("plain", *(() if is_tiny else (3072, 24, 3, torch.bfloat16)))
    model = comfy.model_patcher.ModelPatcher(flux, device, memory.unet_offload_device())
    models = {
        "eager": model,
        "inductor": model.clone(),
        "firesteel": CompileModel().compile(model)[0],
    }
    # As ComfyUI's own node does, whose module needs all of the server's packages.
    options = {"guard_filter_fn": lambda gs: ["transformer_options" not in g.name for g in gs]}
    set_torch_compile_wrapper(model=models["inductor"], backend="inductor", options=options)
    text = [[torch.randn(1, 256, tiny_flux.TEXT_WIDTH), {"pooled_output": torch.randn(1, 16)}]]
    latents = [torch.randn(1, 16, *(s // (64 if is_tiny else 8) for s in size)) for size in SIZES]

    def sample(model: Any, noise: torch.Tensor) -> torch.Tensor:
        settings = STEPS, 1.0, "euler", "simple", text, text, torch.zeros_like(noise)
        return comfy.sample.sample(model, noise, *settings, disable_pbar=True)

    rows = []
    for (height, width), noise in zip(SIZES, latents, strict=True):
        runs = {key: partial(sample, each, noise) for key, each in models.items()}
        rows.append(_row(f"A step, {height} x {width}", runs, STEPS))

    vaes = {key: tiny_flux.vae(*(() if is_tiny else (128, (1, 2, 4, 4), 2))) for key in models}
    vaes["inductor"].first_stage_model.decoder.compile()  # ComfyUI has no node for this.
    vaes["firesteel"] = CompileVae().compile(vaes["firesteel"])[0]
    runs = {key: partial(each.decode, latents[0]) for key, each in vaes.items()}
    return [*rows, _row("Decoding, {} x {}".format(*SIZES[0]), runs, 1)]


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("flags", nargs=-1)
def main(folder: Path, flags: tuple[str, ...]) -> None:
    _start(folder, flags)
    import torch

    import firesteel

    with torch.inference_mode():
        rows = _rows()
    if faults := firesteel.report().to_dict()["fallbacks"]:
        raise click.ClickException(f"A part ran uncompiled: {faults[0]['error']}")
    heading = ["", "Eager", "Inductor", "Firesteel", "Over eager", "Over Inductor", "Differences"]
    click.echo(markdown_table(heading, rows))


if __name__ == "__main__":
    main()
