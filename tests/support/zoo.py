"""Miniatures of common architectures. Each function gives a model with random weights, and its arguments."""

import diffusers
import torch
import transformers as hf
from support.language import miniature

LAYERS = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = LAYERS | {"vocab_size": 96, "num_key_value_heads": 1, "bos_token_id": 1, "eos_token_id": 2}
PAIRS = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
}
PAIRS |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
IMAGE_TOKEN = 90


def pixels(size=32, batch=2):
    return {"pixel_values": torch.randn(batch, 3, size, size)}


def _resnet_config(**options):
    return hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], **options)


def resnet():
    return hf.ResNetForImageClassification(_resnet_config()), pixels()


def efficientnet():
    stages = {"kernel_sizes": [3, 5], "in_channels": [32, 16], "out_channels": [16, 24], "strides": [1, 2]}
    stages |= {"num_block_repeats": [1, 1], "expand_ratios": [1, 6], "depthwise_padding": []}
    config = hf.EfficientNetConfig(width_coefficient=0.25, depth_coefficient=1.0, hidden_dim=320, **stages)
    return hf.EfficientNetForImageClassification(config), pixels()


def convnext():
    config = hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], layer_scale_init_value=1.0)
    return hf.ConvNextForImageClassification(config), pixels()


def detr():
    config = hf.DetrConfig(backbone_config=_resnet_config(out_features=["stage2"]), num_queries=5, **PAIRS)
    return hf.DetrForObjectDetection(config), pixels() | {
        "pixel_mask": torch.ones(2, 32, 32, dtype=torch.long)
    }


def segformer():
    stages = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16], "patch_sizes": [7, 3]}
    stages |= {"strides": [4, 2], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2]}
    config = hf.SegformerConfig(num_encoder_blocks=2, decoder_hidden_size=16, **stages)
    return hf.SegformerForSemanticSegmentation(config), pixels()


def dpt():
    neck = {"backbone_out_indices": [0, 1, 2, 3], "neck_hidden_sizes": [8] * 4, "fusion_hidden_size": 16}
    config = hf.DPTConfig(image_size=32, patch_size=8, **LAYERS | {"num_hidden_layers": 4}, **neck)
    config.initializer_range = 0.2
    model = hf.DPTForDepthEstimation(config)
    model.head.head[-2].weight.data.abs_()  # Else its last ReLU may leave only zeros.
    return model, pixels()


def sam():
    vision = LAYERS | {"num_hidden_layers": 2, "global_attn_indexes": [1], "window_size": 3, "mlp_dim": 32}
    vision |= {"image_size": 32, "patch_size": 8, "output_channels": 32, "num_pos_feats": 16}
    config = hf.SamConfig(
        vision_config=vision,
        prompt_encoder_config={"hidden_size": 32, "image_size": 32, "patch_size": 8},
        mask_decoder_config={
            "hidden_size": 32,
            "mlp_dim": 32,
            "num_attention_heads": 2,
            "iou_head_hidden_dim": 8,
        },
    )
    return hf.SamModel(config), pixels(batch=1) | {"input_points": torch.rand(1, 1, 2, 2) * 32}


def whisper():
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1)
    config = hf.WhisperConfig(vocab_size=96, num_mel_bins=8, max_source_positions=20, **PAIRS, **tokens)
    arguments = {"input_features": torch.randn(2, 8, 40), "decoder_input_ids": torch.randint(96, (2, 5))}
    return hf.WhisperForConditionalGeneration(config), arguments


def wav2vec2():
    front = {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
    config = hf.Wav2Vec2Config(num_conv_pos_embeddings=8, num_conv_pos_embedding_groups=2, **front, **LAYERS)
    mask = (torch.arange(200) < torch.tensor([[200], [150]])).long()
    return hf.Wav2Vec2ForCTC(config), {"input_values": torch.randn(2, 200), "attention_mask": mask}


def encodec():
    config = hf.EncodecConfig(
        hidden_size=8, num_filters=4, upsampling_ratios=[4, 2], codebook_size=16, num_lstm_layers=1
    )
    model = hf.EncodecModel(config)
    sound = torch.randn(1, 1, 50) * 30
    model.quantizer.layers[0].codebook.embed[:7] = model.encoder(sound)[0].T.detach()  # So that codes differ.
    model.quantizer.get_num_quantizers_for_bandwidth = lambda bandwidth=None: 1
    return model, {"input_values": sound}


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    arguments = {"sample": torch.randn(2, 4, 8, 8), "encoder_hidden_states": torch.randn(2, 5, 8)}
    return model, arguments | {"timestep": torch.tensor([3, 700])}


def vae():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    model = diffusers.AutoencoderKL(block_out_channels=(8, 16), norm_num_groups=4, **blocks)
    return model, {"sample": torch.randn(1, 3, 16, 16)}


def _prompt_with_image(patches):
    return torch.tensor([[5, 89, *[IMAGE_TOKEN] * patches, 88, 7, 8]])


def llava():
    vision = hf.CLIPVisionConfig(image_size=16, patch_size=8, **LAYERS)
    config = hf.LlavaConfig(
        vision_config=vision, text_config=hf.LlamaConfig(**TEXT), image_token_index=IMAGE_TOKEN
    )
    return hf.LlavaForConditionalGeneration(config), pixels(16, 1) | {"input_ids": _prompt_with_image(4)}


def qwen2_vl():
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    config = hf.Qwen2VLConfig(
        text_config=TEXT | {"rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 4},
        image_token_id=IMAGE_TOKEN,
        vision_start_token_id=89,
        vision_end_token_id=88,
    )
    ids = _prompt_with_image(4)
    arguments = {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE_TOKEN).int()}
    arguments |= {"pixel_values": torch.randn(16, 96), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    return hf.Qwen2VLForConditionalGeneration(config), arguments


def qwen3_moe():
    model = miniature("qwen3_moe", num_experts=6, num_experts_per_tok=2, moe_intermediate_size=32, head_dim=8)
    return model, {"input_ids": torch.randint(96, (2, 7))}


ZOO = [resnet, efficientnet, convnext, detr, segformer, dpt, sam, whisper, wav2vec2, encodec, unet, vae]
ZOO += [llava, qwen2_vl, qwen3_moe]
