"""Writes a transformers model as a GGUF file with no tokenizer, in llama.cpp's conventions."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind

_ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}
_MERGES_A_TOKEN = 2.2  # As in Llama 3.
_STOCK = 4093  # The blocks that a tensor repeats. It is a prime, so that neighbouring rows differ.
Edit = Callable[[gguf.GGUFWriter, dict[str, Any]], object]


def write_gguf(model: Any, path: Path, kind: Kind = Kind.F32, edit: Edit | None = None) -> Path:
    """Matrices are of that kind. `edit` may add metadata, and change the tensors before they are packed."""
    config = model.config
    name = _ARCHITECTURES.get(config.model_type, config.model_type)
    depth = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer, tensors = gguf.GGUFWriter(path, name), tensors_of(model, name, depth)
    describe(writer, config, depth, rope)
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** (-torch.arange(0, depth, 2) / depth)
        tensors["rope_freqs.weight"] = plain / model.model.rotary_emb.inv_freq
    if edit:
        edit(writer, tensors)
    for key, tensor in tensors.items():
        own = kind if tensor.dim() == 2 else Kind.F32
        writer.add_tensor(key, gguf.quantize(tensor.numpy(), own), raw_dtype=own)
    return finish(writer, path)


def write_enlarged(source: Path, model: Any, path: Path) -> Path:
    """A Q4_K_M file of a Llama on the meta device, filled with the blocks of a smaller one.

    It has the types that llama-quantize would choose, which needs the model in floats and minutes for it.
    """
    config, given = model.config, gguf.GGUFReader(source).tensors
    depth, layers = config.hidden_size // config.num_attention_heads, config.num_hidden_layers
    writer = gguf.GGUFWriter(path, "llama")
    describe(writer, config, depth, config.rope_parameters)
    finer = {"output.weight"} | {
        f"blk.{layer}.{name}.weight"
        for layer in range(layers)
        if not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
        for name in ("attn_v", "ffn_down")
    }
    stock = {
        kind: next(own.data for own in given if own.tensor_type == kind).reshape(-1, size)[:_STOCK]
        for kind, (_, size) in gguf.GGML_QUANT_SIZES.items()
        if kind in (Kind.Q4_K, Kind.Q6_K)
    }
    for number, (key, tensor) in enumerate(tensors_of(model, "llama", depth).items()):
        if tensor.dim() == 1:
            writer.add_tensor(key, np.ones(tensor.shape, np.float32))
            continue
        kind = Kind.Q6_K if key in finer else Kind.Q4_K
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
        writer.add_tensor(key, np.resize(np.roll(stock[kind], number, 0), shape), raw_dtype=kind)
    return finish(writer, path)


def write_with_vocabulary(source: Path, path: Path) -> Path:
    """Copies a file, and adds made-up tokens and merges, so that its header is as long as a real one."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), field.types[0])
    count = reader.fields[f"{writer.arch}.vocab_size"].contents()
    writer.add_token_list([f"w{index}" for index in range(count)])
    writer.add_token_types([gguf.TokenType.NORMAL] * count)
    writer.add_token_merges([f"w {index}" for index in range(int(count * _MERGES_A_TOKEN))])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    return finish(writer, path)


def finish(writer: gguf.GGUFWriter, path: Path) -> Path:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def describe(writer: gguf.GGUFWriter, config: Any, depth: int, rope: dict[str, Any]) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(depth)
    writer.add_value_length(depth)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_tokenizer_model("no_vocab")
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    if writer.arch == "gemma3":
        writer.add_sliding_window(config.sliding_window)


def tensors_of(
    model: Any, architecture: str, depth: int, interleaves: bool = True
) -> dict[str, torch.Tensor]:
    """Without `interleaves`, all are views of the model's weights."""
    family = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(family, model.config.num_hidden_layers), {}
    interleaved = torch.stack([torch.arange(depth // 2), torch.arange(depth // 2, depth)], 1).flatten()
    for key, weight in model.named_parameters():
        weight = weight.detach()
        if interleaves and architecture == "llama" and key.split(".")[-2] in ("q_proj", "k_proj"):
            weight = torch.cat([head[interleaved] for head in weight.split(depth)])
        if architecture == "gemma3" and key.endswith("norm.weight"):
            weight = weight + 1
        name = names.get_name(key.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias"))
        if key.endswith("experts.gate_up_proj"):  # Every build of llama.cpp reads the halves apart.
            halves = (f"blk.{key.split('.')[2]}.ffn_{half}_exps.weight" for half in ("gate", "up"))
            tensors.update(zip(halves, weight.chunk(2, 1), strict=True))
        else:
            tensors[name + ".weight" * name.endswith("_exps")] = weight
    return tensors
