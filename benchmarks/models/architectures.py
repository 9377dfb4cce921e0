"""The models, at their real sizes and in miniature, with random weights."""

import importlib
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..tensors import fill_random


@dataclass(frozen=True)
class Architecture:
    class_name: str
    config: dict[str, Any]  # Where the real model differs from the class's defaults.
    miniature: dict[str, Any]
    library: str = "transformers"

    def shrunk(self) -> "Architecture":
        return replace(self, config=self.config | self.miniature)

    def build(self, dtype: torch.dtype) -> Any:
        """On the CPU. The stock initialisation would take longer than the benchmark."""
        return with_random_weights(self.unfilled(dtype))

    def unfilled(self, dtype: torch.dtype) -> Any:
        """Returns the model with weights that nothing has written, and that take no memory yet."""
        import transformers
        from transformers.initialization import no_init_weights

        transformers.logging.set_verbosity_error()
        model_class = getattr(importlib.import_module(self.library), self.class_name)
        torch.set_default_dtype(dtype)  # As from_pretrained does, so that rotary tables stay in float32.
        try:
            with no_init_weights():
                if self.library == "transformers":
                    model = model_class(model_class.config_class(**self.config))
                else:
                    model = model_class(**self.config)
        finally:
            torch.set_default_dtype(torch.float32)
        if self.library == "transformers":
            model.tie_weights()
        return model


def with_random_weights(model: Any) -> Any:
    """Every layer keeps the size of its input, so that each one shows in the result."""
    for name, parameter in model.named_parameters():
        if not parameter.is_floating_point():
            continue
        if parameter.ndim > 1:
            fill_random(parameter.detach(), scale=parameter[0].numel() ** -0.5)
        else:
            fill_random(parameter.detach(), mean=0 if name.endswith("bias") else 1, scale=0.02)
    return model.eval()


def mask_r_cnn(side: int, is_miniature: bool) -> Any:
    """Every score passes the threshold, so that the heads get as many boxes as in a crowded photograph."""
    from torchvision.models import detection

    options: dict[str, Any] = {"min_size": side, "box_score_thresh": 0.0}
    if is_miniature:
        backbone = torch.nn.Conv2d(3, 4, 8, 8)
        backbone.out_channels = 4
        options |= {"rpn_anchor_generator": detection.rpn.AnchorGenerator(((16,),), ((1.0,),))}
        model = detection.MaskRCNN(backbone, 3, box_detections_per_img=1, **options)
    else:
        model = detection.maskrcnn_resnet50_fpn(weights=None, weights_backbone=None, **options)
    return with_random_weights(model)


def _layers(width: int, inner: int, layers: int, heads: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }


def _llama(vocabulary: int, key_heads: int, layers: dict[str, Any]) -> dict[str, Any]:
    return dict(layers, vocab_size=vocabulary, num_key_value_heads=key_heads, tie_word_embeddings=True)


_TINY = _layers(32, 64, 1, 4)
_TINY_STAGES = {"hidden_sizes": [8, 16, 16, 32], "depths": [1] * 4}
LLAMA_1B = Architecture(
    "LlamaForCausalLM", _llama(128256, 8, _layers(2048, 8192, 16, 32)), _llama(1000, 2, _TINY)
)
LLAMA_8B = Architecture(
    "LlamaForCausalLM",
    _llama(128256, 8, _layers(4096, 14336, 32, 32)) | {"tie_word_embeddings": False},
    _llama(1000, 2, _TINY),
)
_BLOCKS_WIDE = _llama(1000, 2, _layers(256, 256, 2, 4)) | {"head_dim": 64}
QWEN3_5 = Architecture(
    "Qwen3_5ForCausalLM",
    _llama(248320, 2, _layers(2048, 6144, 24, 8)) | {"head_dim": 256, "linear_num_value_heads": 16},
    _BLOCKS_WIDE
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
)
QWEN3_EXPERTS = Architecture(
    "Qwen3MoeForCausalLM",
    _llama(151936, 4, _layers(2048, 6144, 12, 32))
    | {"head_dim": 128, "num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"norm_topk_prob": True},
    _BLOCKS_WIDE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
)
SMOLLM2 = Architecture(
    "LlamaForCausalLM", _llama(49152, 3, _layers(576, 1536, 30, 9)), _llama(1000, 2, _TINY)
)
_NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}  # It would drown a tiny step.
GPT2 = Architecture(
    "GPT2LMHeadModel", {}, dict(_NO_DROPOUT, vocab_size=1000, n_embd=32, n_layer=1, n_head=4, eos_token_id=2)
)
MINILM = Architecture("BertModel", _layers(384, 1536, 6, 12), dict(_TINY, vocab_size=1000))
VIT = Architecture("ViTForImageClassification", {"num_labels": 1000}, dict(_TINY, image_size=32))
RESNET_50 = Architecture("ResNetForImageClassification", {"num_labels": 1000}, _TINY_STAGES)
RESNET_18 = Architecture(
    "ResNetForImageClassification",
    {"num_labels": 1000, "layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]},
    _TINY_STAGES,
)
CONVNEXT = Architecture("ConvNextForImageClassification", {"num_labels": 1000}, _TINY_STAGES)
WHISPER = Architecture(
    "WhisperModel",  # Only its encoder runs, so its decoder is left empty.
    {
        "d_model": 768,
        "encoder_layers": 12,
        "encoder_attention_heads": 12,
        "encoder_ffn_dim": 3072,
        "decoder_layers": 0,
    },
    {"d_model": 48, "encoder_layers": 1, "encoder_ffn_dim": 64, "max_source_positions": 16},
)
UNET = Architecture(
    "UNet2DConditionModel",
    {"sample_size": 64, "cross_attention_dim": 768},
    {"block_out_channels": [16] * 4, "norm_num_groups": 2, "layers_per_block": 1},
    library="diffusers",
)
VAE = Architecture(
    "AutoencoderKL",
    {
        "block_out_channels": [128, 256, 512, 512],
        "layers_per_block": 2,
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
    },
    {"block_out_channels": [8] * 4, "norm_num_groups": 2, "layers_per_block": 1},
    library="diffusers",
)
SDXL_UNET = Architecture(
    "UNet2DConditionModel",
    {
        "sample_size": 128,
        "block_out_channels": [320, 640, 1280],
        "down_block_types": ["DownBlock2D", *["CrossAttnDownBlock2D"] * 2],
        "up_block_types": [*["CrossAttnUpBlock2D"] * 2, "UpBlock2D"],
        "transformer_layers_per_block": [1, 2, 10],
        "attention_head_dim": [5, 10, 20],
        "cross_attention_dim": 2048,
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    },
    {
        "block_out_channels": [16] * 3,
        "attention_head_dim": 2,
        "transformer_layers_per_block": 1,
        "norm_num_groups": 2,
        "layers_per_block": 1,
    },
    library="diffusers",
)
FLUX = Architecture(
    "FluxTransformer2DModel",
    {},
    {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2},
    library="diffusers",
)
FLUX_BLOCKS = replace(FLUX, config={"num_layers": 1, "num_single_layers": 2})
