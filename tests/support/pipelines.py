"""Miniatures of diffusers' pipelines. Each maker gives one, and its arguments with the prompt encoded."""

import diffusers
import torch

_TWO_DOWN = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
_ONE_LAYER = {"num_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
_NO_TEXT = dict.fromkeys(["text_encoder", "tokenizer"])
_NO_SECOND_TEXT = dict.fromkeys(["text_encoder_2", "tokenizer_2"])


def _vae(**options):
    return diffusers.AutoencoderKL(block_out_channels=(8, 8), norm_num_groups=4, **_TWO_DOWN, **options)


def _unet(**options):
    blocks = {
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    }
    sizes = {
        "block_out_channels": (8, 16),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "attention_head_dim": 2,
    }
    return diffusers.UNet2DConditionModel(8, cross_attention_dim=32, **blocks, **sizes, **options)


def _embedded(*names, pooled=False):
    arguments = {f"{name}_embeds": torch.randn(1, 5, 32) for name in names}
    return arguments | {
        f"{name.removesuffix('prompt')}pooled_prompt_embeds": torch.randn(1, 32) for name in names if pooled
    }


def stable_diffusion():
    parts = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    pipeline = diffusers.StableDiffusionPipeline(
        _vae(), unet=_unet(), scheduler=diffusers.PNDMScheduler(skip_prk_steps=True), **_NO_TEXT, **parts
    )
    return pipeline, _embedded("prompt", "negative_prompt")


def sdxl():
    unet = _unet(
        addition_embed_type="text_time", addition_time_embed_dim=4, projection_class_embeddings_input_dim=56
    )
    pipeline = diffusers.StableDiffusionXLPipeline(
        _vae(), unet=unet, scheduler=diffusers.EulerDiscreteScheduler(), **_NO_TEXT, **_NO_SECOND_TEXT
    )
    return pipeline, _embedded("prompt", "negative_prompt", pooled=True)


def sd3():
    widths = dict.fromkeys(["joint_attention_dim", "caption_projection_dim", "pooled_projection_dim"], 32)
    transformer = diffusers.SD3Transformer2DModel(
        8, in_channels=4, out_channels=4, **_ONE_LAYER | {"num_layers": 2}, **widths
    )
    parts = _NO_TEXT | _NO_SECOND_TEXT | dict.fromkeys(["text_encoder_3", "tokenizer_3"])
    pipeline = diffusers.StableDiffusion3Pipeline(
        transformer, diffusers.FlowMatchEulerDiscreteScheduler(), _vae(shift_factor=0.1), **parts
    )
    return pipeline, _embedded("prompt", "negative_prompt", pooled=True)


def flux(head_depth=16):
    sizes = _ONE_LAYER | {"attention_head_dim": head_depth, "axes_dims_rope": (head_depth - 12, 6, 6)}
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16, num_single_layers=1, joint_attention_dim=32, pooled_projection_dim=32, **sizes
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    pipeline = diffusers.FluxPipeline(
        scheduler, _vae(shift_factor=0.1), transformer=transformer, **_NO_TEXT, **_NO_SECOND_TEXT
    )
    return pipeline, _embedded("prompt", pooled=True)


def _video_vae(kind):
    sizes = {
        "base_dim": 4,
        "z_dim": 4,
        "dim_mult": [1, 1],
        "num_res_blocks": 1,
        "temperal_downsample": [True],
    }
    return kind(**sizes, latents_mean=[0.0] * 4, latents_std=[1.0] * 4)


def qwen_image():
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=16, out_channels=4, joint_attention_dim=32, axes_dims_rope=(8, 4, 4), **_ONE_LAYER
    )
    vae, scheduler = _video_vae(diffusers.AutoencoderKLQwenImage), diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.QwenImagePipeline(scheduler, vae, transformer=transformer, **_NO_TEXT)
    return pipeline, _embedded("prompt") | {
        "prompt_embeds_mask": torch.ones(1, 5, dtype=torch.int64),
        "true_cfg_scale": 1,
    }


def wan():
    transformer = diffusers.WanTransformer3DModel(
        in_channels=4, out_channels=4, text_dim=32, freq_dim=16, ffn_dim=32, rope_max_seq_len=16, **_ONE_LAYER
    )
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    vae = _video_vae(diffusers.AutoencoderKLWan)
    vae.register_to_config(scale_factor_temporal=2, scale_factor_spatial=2)
    pipeline = diffusers.WanPipeline(vae=vae, scheduler=scheduler, transformer=transformer, **_NO_TEXT)
    return pipeline, _embedded("prompt", "negative_prompt") | {"num_frames": 3}


@torch.no_grad()
def picture(pipeline, arguments, device="cpu", steps=3):
    pipeline.set_progress_bar_config(disable=True)
    moved = {name: value.to(device) if torch.is_tensor(value) else value for name, value in arguments.items()}
    options = {"height": 16, "width": 16, "num_inference_steps": steps, "output_type": "pt"}
    return pipeline(**moved, **options, generator=torch.Generator().manual_seed(0))[0].float().cpu()
