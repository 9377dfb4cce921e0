"""Newer architectures, from files that are laid out here as llama.cpp's converter lays them out."""

import re

import gguf
import pytest
import torch
import transformers
from support import to_device
from support.language import miniature, prompt

import torch_webgpu_ops as wg
from benchmarks.language.gguf_writer import finish

pytestmark = pytest.mark.filterwarnings("error:.*slower path")
SIZES = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "initializer_range": 0.1}
SIZES |= {"max_position_embeddings": 128, "rms_norm_eps": 1e-5}
KEYS = {"block_count": 2, "context_length": 128, "embedding_length": 64, "feed_forward_length": 64}
KEYS |= {"attention.head_count": 4, "attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-5}
KEYS |= {"attention.key_length": 16, "rope.freq_base": 1e3, "vocab_size": 96}
ROPE = {"rope_type": "default", "rope_theta": 1e3}
YARN = ROPE | {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 8}
YARN_KEYS = {"type": "yarn", "factor": 16.0, "original_context_length": 8}
YARN_KEYS = {f"rope.scaling.{key}": value for key, value in YARN_KEYS.items()}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
EXPERT_KEYS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16}
DELTA |= {"linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
DELTA["rope_parameters"] = ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
DELTA_KEYS = {"conv_kernel": 4, "state_size": 16, "group_count": 2, "time_step_rank": 6, "inner_size": 96}
DELTA_KEYS = {f"ssm.{key}": value for key, value in DELTA_KEYS.items()} | {"full_attention_interval": 2}
DELTA_KEYS |= {"rope.dimension_count": 8, "rope.dimension_sections": [2, 1, 1, 0]}
GEMMA = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6, "global_head_dim": 32}
GEMMA |= {"vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 32, "enable_moe_block": True}
GEMMA |= {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA["rope_parameters"] = {
    "sliding_attention": ROPE | {"rope_theta": 100.0},
    "full_attention": ROPE | {"rope_type": "proportional", "partial_rotary_factor": 0.25},
}
GEMMA_KEYS = {"key_length": 32, "key_length_swa": 16, "sliding_window": 6}
GEMMA_KEYS |= {"sliding_window_pattern": [True, False]}
GEMMA_KEYS = {f"attention.{key}": value for key, value in GEMMA_KEYS.items()} | EXPERT_KEYS
GEMMA_KEYS |= {"rope.freq_base_swa": 100.0, "embedding_length_per_layer_input": 32}
FAMILIES = {
    "qwen3moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}, EXPERT_KEYS),
    "qwen35": ("qwen3_5_text", DELTA, DELTA_KEYS),
    "qwen35moe": (
        "qwen3_5_moe_text",
        DELTA | EXPERTS | {"shared_expert_intermediate_size": 64},
        DELTA_KEYS | EXPERT_KEYS | {"expert_shared_feed_forward_length": 64},
    ),
    "gemma4": ("gemma4_text", GEMMA, GEMMA_KEYS),
    "gpt-oss": (
        "gpt_oss",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32, "sliding_window": 6}
        | {"rope_parameters": YARN},
        EXPERT_KEYS | YARN_KEYS | {"attention.sliding_window": 6},
    ),
    "phi3": ("phi3", {"rope_parameters": ROPE | {"partial_rotary_factor": 0.5}}, {"rope.dimension_count": 8}),
    "mistral3": (
        "ministral3",
        {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.25}},
        YARN_KEYS | {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.25},
    ),
    "lfm2": (
        "lfm2",
        {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
        {"attention.head_count_kv": [0, 2], "shortconv.l_cache": 3},
    ),
}
NAMES = {
    "linear_attn.dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "self_attn.sinks": "attn_sinks.weight",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.down_proj_bias": "ffn_down_exps.bias",
}
MERGED = {
    "attn_qkv_gate": ["attn_qkv", "attn_gate"],
    "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
    "attn_qkv": ["attn_q", "attn_k", "attn_v"],
}
VALUE_HEADS = torch.tensor([0, 3, 1, 4, 2, 5])  # The first of each key head, then the second, and so on.


def is_packed(path, weight):
    is_matrix = weight.dim() > 1 and weight.shape[-1] % 32 == 0
    return is_matrix and not re.search(r"bias|router|gate\.weight|gate_inp", path)


def value_heads_interleaved(weight, name):
    if "ssm_out" in name:
        return weight.unflatten(1, (6, -1))[:, VALUE_HEADS].flatten(1)
    if not re.search("attn_qkv|attn_gate|ssm_(?!norm)", name):
        return weight
    others, values = weight.tensor_split([64 if re.search("qkv|conv", name) else 0])
    return torch.cat([others, values.unflatten(0, (6, -1))[VALUE_HEADS].flatten(0, 1)])


def converted(model, architecture):
    """Yields the tensors of a file in the older layout."""
    family = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(family, 2)
    for path, weight in model.state_dict().items():
        if path == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        own = next(
            (f"blk.{path.split('.')[2]}.{to}" for end, to in NAMES.items() if path.endswith(end)), None
        )
        name = own or table.get_name(path, (".weight", ".bias"))
        if architecture.startswith("qwen35"):
            name = name.replace("ffn_norm", "post_attention_norm")
            weight = -weight.exp() if path.endswith("A_log") else weight
            weight = value_heads_interleaved(weight, name) + bool(re.search("(?<!ssm)_norm", name))
        if architecture == "mistral3" and re.search(r"attn_[qk]\.", name):
            weight = weight.unflatten(0, (-1, 2, 8)).transpose(1, 2).flatten(0, 2)
        if architecture == "gpt-oss" and weight.dim() == 3:
            weight = weight.mT
        if "gate_up" not in name:
            yield name, weight.squeeze()[None] if weight.numel() == 1 else weight.squeeze()
            continue
        halves = (weight[:, ::2], weight[:, 1::2]) if architecture == "gpt-oss" else weight.chunk(2, 1)
        yield from zip((name.replace("gate_up", half) for half in ("gate", "up")), halves, strict=True)
    if architecture == "gemma4":
        yield "rope_freqs.weight", torch.tensor([1.0] * 4 + [1e30] * 12)


def merge(tensors, architecture):
    experts = {} if architecture == "gpt-oss" else {"ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"]}
    for whole, parts in (MERGED | experts).items():
        for first in [name for name in tensors if f".{parts[0]}." in name]:
            names = [first.replace(parts[0], part) for part in parts]
            if tensors.keys() >= set(names):
                joined = torch.cat([tensors.pop(name) for name in names], int(whole in experts))
                tensors[first.replace(parts[0], whole)] = joined


@torch.no_grad()
def written(architecture, path, kind, is_merged, extra=()):
    model_type, sizes, keys = FAMILIES[architecture]
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    model = miniature(model_type, **SIZES | {"rope_parameters": dict(ROPE)} | sizes)
    for name, weight in model.state_dict().items():
        weight += 0.2 * torch.randn_like(weight) * (weight.dim() == 1 or "bias" in name)
        if is_packed(name, weight):  # Whole steps of one size survive any order of rows and columns.
            weight.copy_((weight * 256).round().clamp(-127, 127) / 256)
    writer, tensors = gguf.GGUFWriter(path, architecture), dict(converted(model, architecture), **dict(extra))
    for key, value in (KEYS | keys).items():
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.add_eos_token_id(2)
    if is_merged:
        merge(tensors, architecture)
    for name, weight in tensors.items():
        own = kind if is_packed(name, weight) else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, stored(weight.contiguous(), own), raw_dtype=own)
    return model, finish(writer, path)


def stored(weight, kind):
    """Q8_0's blocks all get the step 1/256 here, so they hold such weights exactly."""
    if kind.name == "F32":
        return weight.numpy()
    steps = (weight * 256).to(torch.int8).unflatten(-1, (-1, 32)).view(torch.uint8)
    scale = torch.tensor([1 / 256], dtype=torch.float16).view(torch.uint8).expand(*steps.shape[:-1], 2)
    return torch.cat([scale, steps], -1).flatten(-2).numpy()


@pytest.mark.parametrize("architecture", FAMILIES)
@pytest.mark.parametrize(("kind", "is_merged"), [("F32", False), ("Q8_0", True)])
@torch.no_grad()
def test_a_file_gives_the_logits_of_its_source_and_so_does_its_saved_folder(
    architecture, kind, is_merged, tmp_path
):
    """The model runs on the CPU, since it is the file's reading that is in question."""
    model, path = written(architecture, tmp_path / "a.gguf", gguf.GGMLQuantizationType[kind], is_merged)
    loaded, batch = wg.load_gguf(path, dtype=torch.float32), prompt(14)
    for name, weight in loaded.named_parameters():
        if "experts" in name and "bias" not in name:
            assert getattr(weight, "format", "f32") == kind.lower()
    loaded.save_pretrained(tmp_path)
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu")
    for each in (loaded.cpu(), again):
        with wg.options(fallback="allow"):
            torch.testing.assert_close(each(**batch).logits, model(**batch).logits, atol=2e-5, rtol=1e-4)


def test_packed_experts_and_recurrent_layers_decode_on_the_device(tmp_path):
    model, path = written("qwen35moe", tmp_path / "a.gguf", gguf.GGMLQuantizationType.Q8_0, is_merged=False)
    inputs = prompt() | {"min_new_tokens": 4, "max_new_tokens": 4}
    actual = wg.load_gguf(path, dtype=torch.float32).generate(**to_device(inputs))
    assert actual.tolist() == model.generate(**inputs).tolist()


def test_long_rotary_factors_and_their_gain_reach_a_folder_of_floats(tmp_path, monkeypatch):
    factors, keys = torch.tensor([1.0, 2.0, 3.0, 5.0]), FAMILIES["phi3"][2]
    monkeypatch.setitem(keys, "rope.scaling.original_context_length", 16)
    monkeypatch.setitem(keys, "rope.scaling.attn_factor", 1.25)
    extra = {"rope_factors_long.weight": factors, "rope_factors_short.weight": torch.ones(4)}
    model, path = written("phi3", tmp_path / "a.gguf", gguf.GGMLQuantizationType.Q8_0, False, extra)
    wg.load_gguf(path).dequantize().save_pretrained(tmp_path)
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(again.model.rotary_emb.inv_freq, model.model.rotary_emb.inv_freq / factors)
    assert (again.model.rotary_emb.attention_scaling, again.config.original_max_position_embeddings) == (
        1.25,
        16,
    )
