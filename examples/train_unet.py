"""Train a small diffusion UNet on photographs, with Firesteel and in eager mode side by side."""

import copy
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click
import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler
from PIL import Image
from rich.console import Console
from torch import Tensor

import firesteel
from examples.photos import epoch_of_batches, load_photos
from examples.unet import BUCKETS, PROMPT_TOKENS, PROMPT_WIDTH, UNet

BATCH = 4
LOSS_TOLERANCE = 1e-3
# PyTorch traces the first image size as it is, and makes the sizes symbolic at the second.
COMPILING_STEPS = ("compiling or loading the first size", "the same, once for every other size")
HEADING = "epoch  step   size    loss  in eager  step time   in eager"


@dataclass(frozen=True)
class Step:
    loss: float
    seconds: float


@dataclass(frozen=True)
class Comparison:
    compiled: Step
    eager: Step
    graphs: int  # compiled so far


class Trainer:
    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def step(self, inputs: Sequence[Tensor], noise: Tensor) -> Step:
        start = time.perf_counter()
        loss = F.mse_loss(self.model(*inputs), noise)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return Step(loss.item(), time.perf_counter() - start)


def train(
    model: torch.nn.Module, photos: Sequence[Image.Image], epochs: int, console: Console
) -> list[Comparison]:
    eager = Trainer(copy.deepcopy(model))
    compiled = Trainer(firesteel.compile(model, strict=True))
    scheduler = DDPMScheduler(beta_schedule="scaled_linear", beta_start=0.00085, beta_end=0.012)
    # A fixed random prompt for each photo stands in for a text encoder's output.
    prompts = torch.randn(len(photos), PROMPT_TOKENS, PROMPT_WIDTH)
    history: list[Comparison] = []
    console.print(HEADING, style="bold")
    for epoch in range(1, epochs + 1):
        for numbers, pixels in epoch_of_batches(photos, BUCKETS, BATCH):
            height, width = pixels.shape[2:]
            noise = torch.randn_like(pixels)
            timesteps = torch.randint(len(scheduler), (BATCH,))
            sizes = torch.tensor([[height, width, 0, 0, height, width]] * BATCH).float()
            noisy = scheduler.add_noise(pixels, noise, timesteps)
            inputs = noisy, timesteps, prompts[numbers], sizes

            if len(history) < len(COMPILING_STEPS):
                console.print(f"{COMPILING_STEPS[len(history)]} ...", style="dim")
            with console.status(f"step {len(history) + 1}", refresh_per_second=2):
                ours = compiled.step(inputs, noise)
                theirs = eager.step(inputs, noise)
            history.append(Comparison(ours, theirs, firesteel.report().to_dict()["graphs"]))
            console.print(
                f"{epoch:>5} {len(history):>5}  {height}x{width} "
                f"{ours.loss:>7.5f} {theirs.loss:>9.5f} "
                f"{ours.seconds * 1000:>7.0f} ms {theirs.seconds * 1000:>7.0f} ms"
            )
    return history


def conclude(history: Sequence[Comparison]) -> None:
    """Sum the run up, and fail if the losses parted or a later step compiled anything."""
    steady = history[len(COMPILING_STEPS) :]
    ours = statistics.median(step.compiled.seconds for step in steady)
    theirs = statistics.median(step.eager.seconds for step in steady)
    click.echo(f"Median step: {ours * 1000:.0f} ms, against {theirs * 1000:.0f} ms in eager mode.")

    for number, step in enumerate(history, 1):
        if not math.isclose(step.compiled.loss, step.eager.loss, rel_tol=LOSS_TOLERANCE):
            raise click.ClickException(f"the loss of step {number} differs from eager's")
    gap = max(abs(step.compiled.loss - step.eager.loss) for step in history)
    click.echo(f"The losses are within {gap:.1e} of eager's.")

    if late := history[-1].graphs - history[len(COMPILING_STEPS) - 1].graphs:
        raise click.ClickException(f"{late} graphs were compiled after the sizes turned symbolic")
    click.echo(f"Nothing was compiled after step {len(COMPILING_STEPS)}.")


@click.command(help=__doc__)
@click.option(
    "--images",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder of your own pictures, instead of those that scikit-image ships.",
)
@click.option("--epochs", type=click.IntRange(min=1), default=2, show_default=True)
def main(images: Path | None, epochs: int) -> None:
    try:
        photos = load_photos(images)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--images") from error
    torch.manual_seed(0)
    model = UNet()
    weights = sum(parameter.numel() for parameter in model.parameters())
    click.echo(
        f"Training a UNet of {weights:,} weights on {len(photos)} photos "
        f"in {len(BUCKETS)} resolution buckets, for {epochs} epochs.\n"
    )
    history = train(model, photos, epochs, Console(highlight=False))
    click.echo(f"\n{firesteel.report()}\n")
    conclude(history)


if __name__ == "__main__":
    main()
