"""Writes GGUF files of random blocks, and reads the benchmark's files back for the peer."""

import math
import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind

from ..blocks import random_blocks, stock_of_blocks
from ..workers import side_by_side
from .gguf_writer import describe, finish, tensors_of

_ARCHITECTURES = {"llama": "llama", "qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35"}
_IN_FLOATS = re.compile(r"ffn_gate_inp|ssm_conv1d")
_PIECE, _THREADS = 1 << 20, 4  # NumPy is quickest on so many bytes as stay in the cache.


def _describe_layers(writer: gguf.GGUFWriter, config: Any) -> None:
    if writer.arch == "qwen3moe":
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if writer.arch == "qwen35":
        rotated = int(config.head_dim * config.rope_parameters["partial_rotary_factor"])
        writer.add_rope_dimension_count(rotated)
        writer.add_rope_dimension_sections([rotated // 2 - 2 * (rotated // 6), rotated // 6, rotated // 6, 0])
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
        writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)


def blank_model(architecture: Any, context: int) -> Any:
    import transformers

    model_class = getattr(transformers, architecture.class_name)
    config = model_class.config_class(**architecture.config, max_position_embeddings=context, eos_token_id=2)
    with torch.device("meta"):
        return model_class(config)


def write_random_blocks(model: Any, path: Path, kind: Kind) -> Path:
    config = model.config
    writer = gguf.GGUFWriter(path, _ARCHITECTURES[config.model_type])
    describe(writer, config, config.head_dim, config.rope_parameters)
    _describe_layers(writer, config)
    stock, random = stock_of_blocks(kind, config.hidden_size), np.random.default_rng(0)
    for name, tensor in tensors_of(model, writer.arch, config.head_dim).items():
        shape = tensor.squeeze().shape
        if len(shape) == 1:
            writer.add_tensor(name, np.full(shape, -0.1 if name.endswith("ssm_a") else 1, np.float32))
        elif _IN_FLOATS.search(name):
            writer.add_tensor(name, random.standard_normal(shape, np.float32) / math.sqrt(shape[-1]))
        else:
            writer.add_tensor(name, random_blocks(stock, kind, shape, random), raw_dtype=kind)
    return finish(writer, path)


def _in_floats(stored: gguf.ReaderTensor, device: str) -> torch.Tensor:
    """NumPy is slow to decode, so a block that repeats is decoded once."""
    data, kind = torch.tensor(stored.data, device=device), stored.tensor_type
    if data.is_floating_point():
        return data.float()
    blocks = data.view(-1, gguf.GGML_QUANT_SIZES[kind][1])
    factors = torch.randint(2**62, blocks.shape[1:], generator=torch.Generator()).to(device)
    digests, picks = torch.cat([(part * factors).sum(1) for part in blocks.split(_PIECE)]).unique(
        return_inverse=True
    )
    places = torch.empty_like(digests).scatter_(0, picks, torch.arange(len(picks), device=device))
    # The package decodes a few rows at a time, so each piece goes as one row.
    pieces = (it.flatten().numpy() for it in blocks[places].cpu().split(_PIECE // blocks.shape[1]))
    values = torch.cat([torch.from_numpy(gguf.dequantize(piece, kind)) for piece in pieces])
    return values.to(device).view(len(places), -1)[picks]


def read_back(path: Path, dtype: torch.dtype, device: str = "cpu") -> Any:
    """Returns the file's model in floats, by the config beside it, and without our package.

    Transformers would hold it all in float32 on the host, and not every version reads a Qwen's file.
    """
    import transformers
    from transformers.initialization import no_init_weights

    config = transformers.AutoConfig.from_pretrained(path.with_suffix(".json"))
    with no_init_weights(), torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    model.tie_weights()
    architecture = _ARCHITECTURES[config.model_type]
    weights = tensors_of(model, architecture, config.head_dim, interleaves=False)

    def fill(stored: gguf.ReaderTensor) -> None:
        weight = weights[stored.name]
        values = _in_floats(stored, device).view(weight.shape)
        if architecture == "qwen35" and re.search(r"(?<!ssm)_norm", stored.name):
            values -= 1
        if architecture == "llama" and re.search(r"attn_[qk]\.", stored.name):
            values = values.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2)
        values = (-values).log() if stored.name.endswith("ssm_a") else values
        weight.copy_(values.reshape(weight.shape))

    side_by_side(fill, gguf.GGUFReader(path).tensors, _THREADS)
    return model
