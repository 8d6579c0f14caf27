"""Libraries find the module inside `firesteel.compile(module)`, as they do in torch's wrapper."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import firesteel
from tests.integrations import tiny


@pytest.mark.no_kernels("the module is never called")
def test_a_diffusers_pipeline_is_saved_with_its_compiled_part(tmp_path):
    import diffusers

    unet = diffusers.UNet2DModel(
        block_out_channels=[8],
        norm_num_groups=2,
        down_block_types=["DownBlock2D"],
        up_block_types=["UpBlock2D"],
    )
    pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())
    pipeline.unet = firesteel.compile(pipeline.unet)
    pipeline.save_pretrained(tmp_path)
    loaded = diffusers.DDIMPipeline.from_pretrained(tmp_path)
    assert_close(loaded.unet.state_dict(), unet.state_dict())


@pytest.mark.no_kernels("the module is never called")
@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_a_distributed_checkpoint_has_the_originals_names():
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    model = tiny.perceptron()
    compiled = firesteel.compile(model)
    assert_close(get_model_state_dict(compiled), dict(model.state_dict()))
    nested = get_model_state_dict(nn.Sequential(compiled))
    assert_close(nested, dict(nn.Sequential(model).state_dict()))
