"""Writes a transformers model as a GGUF file, in llama.cpp's conventions."""

import gguf
import torch
from gguf import GGMLQuantizationType as Kind

ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}


def write_gguf(model, path, kind=Kind.F32, edit=lambda writer, tensors: None):
    """Matrices are of that kind. `edit` may add metadata, and change the arrays before they are packed."""
    config = model.config
    name = ARCHITECTURES.get(config.model_type, config.model_type)
    depth = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer = gguf.GGUFWriter(path, name)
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
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    if name == "gemma3":
        writer.add_sliding_window(config.sliding_window)

    family = next(key for key, value in gguf.MODEL_ARCH_NAMES.items() if value == name)
    names, tensors = gguf.get_tensor_name_map(family, config.num_hidden_layers), {}
    for key, weight in model.named_parameters():
        weight = weight.detach().float()
        if name == "llama" and key.split(".")[-2] in ("q_proj", "k_proj"):
            in_head = torch.stack([torch.arange(depth // 2), torch.arange(depth // 2, depth)], 1).flatten()
            weight = torch.cat([head[in_head] for head in weight.split(depth)])
        is_shifted = name == "gemma3" and key.endswith("norm.weight")
        tensors[names.get_name(key, (".weight", ".bias"))] = (weight + is_shifted).numpy()
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** (-torch.arange(0, depth, 2) / depth)
        tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq).numpy()
    edit(writer, tensors)
    for key, array in tensors.items():
        own = kind if array.ndim == 2 else Kind.F32
        writer.add_tensor(key, array if array.dtype == "uint8" else gguf.quantize(array, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
