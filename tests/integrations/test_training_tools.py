"""Each tool, by its own switch for `torch.compile`, gives what it gives in eager mode."""

import json
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import mse_loss
from torch.testing import assert_close
from torch.utils.data import DataLoader

import firesteel
from tests.integrations import tiny

pytestmark = pytest.mark.slow


def by_name(model):
    return torch.compile(model, backend="firesteel")


@pytest.mark.parametrize(
    "program", ["trainer_trains_evaluates_and_saves", "accelerate_mixes_precision_and_accumulates"]
)
def test_a_tools_own_switch_under_firesteel_run(program, tmp_path, pytestconfig):
    """accelerate, and so Trainer, refuses the name of any backend that is not on its own list."""
    report_file = tmp_path / "report.json"
    run = [sys.executable, "-m", "firesteel", "run", "--strict", "--report", report_file]
    command = [*run, "-m", "tests.integrations.switches", program, tmp_path]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True)
    report = json.loads(report_file.read_text())
    assert report["kernels"] and not report["fallbacks"]


@pytest.mark.filterwarnings("ignore:Firesteel", "ignore:::lightning")
@pytest.mark.parametrize("compile", [by_name, firesteel.compile])
def test_lightning_fits_and_logs(compile):
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = tiny.perceptron()

        def forward(self, inputs):
            return self.layers(inputs)

        def training_step(self, batch):
            loss = mse_loss(self(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05)

    def fit(compile):
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        model = Regression()
        trainer.fit(compile(model), DataLoader(tiny.samples(14), batch_size=4))
        return trainer.callback_metrics["loss"], tiny.weights(model)

    assert_close(fit(compile), fit(lambda model: model))
    report = firesteel.report().to_dict()
    # Dynamo itself can fail on `self.log`, which then runs as Python.
    assert report["kernels"] and {fault["stage"] for fault in report["fallbacks"]} <= {"capture"}


def test_a_diffusers_pipeline_draws_the_same_image(compiles_cleanly):
    import diffusers

    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=[8],
        norm_num_groups=2,
        layers_per_block=1,
        down_block_types=["DownBlock2D"],
        up_block_types=["UpBlock2D"],
    )
    pipeline = diffusers.DDIMPipeline(unet.eval(), diffusers.DDIMScheduler())

    def draw():
        seeded = torch.Generator().manual_seed(0)
        return pipeline(generator=seeded, num_inference_steps=3, output_type="np").images

    expected = draw()
    pipeline.unet = firesteel.compile(pipeline.unet, strict=True)
    assert_close(draw(), expected, rtol=1e-4, atol=1e-4)


def test_a_lora_that_is_swapped_after_compiling_takes_effect(compiles_cleanly, tmp_path):
    import peft
    from peft.utils.hotswap import hotswap_adapter

    def lora(rank):
        return peft.LoraConfig(r=rank, target_modules=["0", "3"], init_lora_weights=False)

    other = peft.get_peft_model(tiny.perceptron(), lora(2))
    with torch.no_grad():
        for weight in other.parameters():
            weight.mul_(2)
    other.save_pretrained(tmp_path)
    inputs = tiny.samples(4).tensors[0]

    @torch.no_grad()
    def use(compile):
        model = compile(peft.get_peft_model(tiny.perceptron(), lora(2)).eval())
        outputs = [model(inputs)]
        hotswap_adapter(model, tmp_path, "default", torch_device="cpu")
        outputs.append(model(inputs))
        model.add_adapter("wider", lora(4))
        model.set_adapter("wider")
        outputs.append(model.eval()(inputs))
        with model.disable_adapter():
            outputs.append(model(inputs))
        model.merge_adapter()
        return [*outputs, model(inputs)]

    expected = use(lambda model: model)
    assert len({output.sum().item() for output in expected[:4]}) == 4
    assert_close(use(by_name), expected)
