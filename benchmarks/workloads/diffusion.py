"""Diffusion models from diffusers, with random weights."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from diffusers import FluxTransformer2DModel, PNDMScheduler
from torch import Tensor, nn

from benchmarks.workloads.setup import (
    Results,
    Setup,
    Workload,
    inference_step,
    replace_linears,
    training_step,
)
from examples.unet import BUCKETS, UNet, random_inputs


class Float8Linear(nn.Module):
    """Stores its weight in 8 bits and widens it at each use, as ComfyUI does."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = nn.Parameter(linear.weight.to(torch.float8_e4m3fn), requires_grad=False)
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype), self.bias)


def flux_fp8(setup: Setup) -> Workload:
    """On a GPU: FLUX's width, at 1024 x 1024, with 6 of its 57 blocks."""
    return _flux(setup, *setup.pick(cpu=(1, 2, 4, 12, 32), gpu=(2, 4, 24, 64, 512)))


def flux_4_layers(setup: Setup) -> Workload:
    return _flux(setup, double=2, single=2, heads=1, side=8, words=16)


def flux_40_layers(setup: Setup) -> Workload:
    return _flux(setup, double=20, single=20, heads=1, side=8, words=16)


def _flux(setup: Setup, double: int, single: int, heads: int, side: int, words: int) -> Workload:
    text_width, pooled_width = setup.pick(cpu=(256, 256), gpu=(4096, 768))

    def make() -> nn.Module:
        model = FluxTransformer2DModel(
            num_layers=double,
            num_single_layers=single,
            num_attention_heads=heads,
            joint_attention_dim=text_width,
            pooled_projection_dim=pooled_width,
        )
        return replace_linears(model, Float8Linear).eval()

    model = setup.compile(setup.build(make))
    with torch.device(setup.device):
        grid = torch.cartesian_prod(torch.arange(1), torch.arange(side), torch.arange(side))
        inputs = {
            "hidden_states": setup.randn(1, side * side, 64),
            "encoder_hidden_states": setup.randn(1, words, text_width),
            "pooled_projections": setup.randn(1, pooled_width),
            "timestep": torch.full((1,), 0.5, dtype=setup.dtype),
            "img_ids": grid.float(),
            "txt_ids": torch.zeros(words, 3),
        }
    sizes = f"{double} + {single} blocks of {heads * 128}, {side * side} + {words} tokens"
    return Workload(inference_step(lambda: model(**inputs).sample), sizes)


def pndm_loop(setup: Setup) -> Workload:
    """A whole sampling loop with a light denoiser. The scheduler's tables stay on the CPU."""
    width, side, steps = setup.pick(cpu=(32, 64, 6), gpu=(128, 128, 6))
    denoiser = setup.build(
        lambda: nn.Sequential(
            nn.Conv2d(4, width, 3, padding=1),
            nn.GroupNorm(8, width),
            nn.SiLU(),
            nn.Conv2d(width, 4, 3, padding=1),
        )
    )
    scheduler = PNDMScheduler(skip_prk_steps=True, beta_schedule="scaled_linear", beta_end=0.012)

    @setup.compile
    def sample(latents: Tensor) -> Tensor:
        scheduler.set_timesteps(steps)
        for timestep in scheduler.timesteps:
            plain, guided = denoiser(torch.cat([latents, latents * 0.5])).chunk(2)
            latents = scheduler.step(plain + 7.5 * (guided - plain), timestep, latents).prev_sample
        return latents

    step = inference_step(sample, setup.randn(1, 4, side, side))
    return Workload(step, f"{steps} steps at {side} x {side}")


def unet_training(setup: Setup) -> Workload:
    """A step is one batch from each resolution bucket, all through one symbolic graph."""
    width, batch, scale = setup.pick(cpu=(32, 2, 1), gpu=(128, 8, 2))
    model = setup.build(lambda: UNet(width))
    compiled, weights = setup.compile(model), list(model.parameters())

    def bucket_step(rows: int, columns: int) -> Callable[[], Results]:
        noisy, timesteps, prompt, sizes = random_inputs(batch, rows, columns, setup.device)
        noisy, prompt, noise = (
            noisy.to(setup.dtype),
            prompt.to(setup.dtype),
            setup.randn(*noisy.shape),
        )
        torch._dynamo.mark_dynamic(noisy, [2, 3])
        return training_step(
            lambda: F.mse_loss(compiled(noisy, timesteps, prompt, sizes), noise), weights
        )

    steps = [bucket_step(rows * scale, columns * scale) for rows, columns in BUCKETS[1:]]

    def step() -> Results:
        for earlier in steps[:-1]:
            earlier()
        return steps[-1]()

    sizes = (
        f"width {width}, {len(steps)} buckets of {batch} images near {32 * scale} x {32 * scale}"
    )
    return Workload(step, sizes)
