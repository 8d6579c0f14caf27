"""Nodes for the real ComfyUI: a tiny FLUX and VAE with seeded weights, and probes."""

import json

import comfy.model_management as memory
import comfy.model_patcher
import comfy.sd
import comfy.supported_models
import torch

import firesteel

WIDTH, TEXT_WIDTH = 64, 32
_Patcher = comfy.model_patcher.ModelPatcher


class ShortOfMemory(_Patcher):
    """ComfyUI never offloads from a CPU. This has it do so, beyond a share of the weights."""

    share = 1.0

    def partially_load(self, device, extra_memory=0, force_patch_weights=False):
        if self.share == 1:
            return super().partially_load(device, extra_memory, force_patch_weights)
        self.unpatch_model(self.offload_device)
        return super().partially_load(device, self.model_size() * self.share, force_patch_weights)


def seeded(network):
    generator = torch.Generator().manual_seed(0)
    for weight in network.parameters():
        values = torch.randn(weight.shape, generator=generator)
        is_scale = weight.dim() == 1
        weight.data.copy_(values * 0.1 + 0.5 if is_scale else values * weight[0].numel() ** -0.5)
    return network


def flux(weights, width=WIDTH, heads=2, depth=2, compute=torch.float32):
    axis = width // heads // 4
    config = comfy.supported_models.FluxSchnell(
        {"image_model": "flux", "in_channels": 16, "out_channels": 16, "patch_size": 2}
        | {"vec_in_dim": 16, "context_in_dim": TEXT_WIDTH, "hidden_size": width, "mlp_ratio": 4.0}
        | {"num_heads": heads, "depth": depth, "depth_single_blocks": 2 * depth, "theta": 10000}
        | {"axes_dim": [2 * axis, axis, axis], "qkv_bias": True, "guidance_embed": False}
        | ({"txt_ids_dims": []} if hasattr(comfy.supported_models, "Flux2") else {})
    )
    config.set_inference_dtype(compute, None)
    state = seeded(config.get_model({}).diffusion_model).state_dict()
    if weights == "fp8":
        config.set_inference_dtype(torch.float8_e4m3fn, compute)
    elif weights == "quantised":
        config.set_inference_dtype(compute, compute)
        quantise(state, config)
    model = config.get_model(state, "")
    model.load_model_weights(state, "")
    return model


def quantise(state, config):
    """fp8 with a scale: a tensor subclass in newer releases, and a second weight in older ones."""
    has_subclass = hasattr(config, "quant_config")
    if has_subclass:
        config.quant_config = {"mixed_ops": True}
    else:
        config.scaled_fp8 = torch.float8_e4m3fn
        config.set_inference_dtype(torch.float8_e4m3fn, config.manual_cast_dtype)
    for name in [name for name, weight in state.items() if weight.dim() == 2]:
        layer, scale = name.removesuffix("weight"), state[name].float().abs().max() / 400
        state[name] = (state[name] / scale).to(torch.float8_e4m3fn)
        state[layer + ("weight_scale" if has_subclass else "scale_weight")] = scale
        if has_subclass:
            text = json.dumps({"format": "float8_e4m3fn"}).encode()
            state[layer + "comfy_quant"] = torch.tensor(list(text), dtype=torch.uint8)


def vae(width=32, multiples=(1, 1, 1, 1), depth=1):
    shape = {"double_z": True, "z_channels": 16, "resolution": 32, "in_channels": 3, "out_ch": 3}
    shape |= {"ch": width, "ch_mult": multiples, "num_res_blocks": depth, "attn_resolutions": []}
    made = comfy.sd.VAE({}, config={"params": {"ddconfig": shape, "embed_dim": 16}})
    seeded(made.first_stage_model)
    made.latent_channels = 16
    return made


def node(results, is_output=False, **inputs):
    def register(function):
        required = {"required": {name: (kind,) for name, kind in inputs.items()}}
        NODE_CLASS_MAPPINGS[function.__name__] = type(
            function.__name__,
            (),
            {"INPUT_TYPES": staticmethod(lambda: required), "RETURN_TYPES": results}
            | {"FUNCTION": "run", "run": staticmethod(function), "OUTPUT_NODE": is_output},
        )
        return function

    return register


NODE_CLASS_MAPPINGS = {}


@node(("MODEL",), weights="STRING")
def tiny_flux(weights):
    return (ShortOfMemory(flux(weights), memory.get_torch_device(), memory.unet_offload_device()),)


@node(("MODEL",), model="MODEL", share="FLOAT")
def keep_share(model, share):
    memory.unload_all_models()
    ShortOfMemory.share = share
    return (model,)


@node(("VAE",))
def tiny_vae():
    return (vae(),)


@node(("CONDITIONING",))
def tiny_prompt():
    generator = torch.Generator().manual_seed(1)
    text, pooled = (torch.randn(s, generator=generator) for s in [(1, 6, TEXT_WIDTH), (1, 16)])
    return ([[text, {"pooled_output": pooled}]],)


@node((), is_output=True, latent="LATENT", image="IMAGE", model="MODEL", path="STRING")
def keep_results(latent, image, model, path):
    report, is_offloaded = firesteel.report().to_dict(), model.model.model_lowvram
    torch.save((latent["samples"], image, json.dumps(report), is_offloaded), path)
    return ()
