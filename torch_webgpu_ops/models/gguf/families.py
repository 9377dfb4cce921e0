"""Each architecture: its model, its config's own fields, and how its tensors differ in a file."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gguf import MODEL_ARCH

from .metadata import Metadata, yarn_gain

Fields = dict[str, Any]
_GEMMA_27B_LAYERS = 62  # The file does not tell that this size scales its queries otherwise.
_WRITERS = "o_proj", "out_proj", "down_proj", "w2"
_NORMS = "input_layernorm", "post_attention_layernorm", "norm"


class Family(NamedTuple):
    model_type: str
    names: MODEL_ARCH  # For the gguf package's table of names.
    fields: Callable[[Metadata, Fields], Fields] = lambda keys, common: {}  # They replace the common ones.
    renamed: Mapping[str, str] = {}  # The names in a layer that the table lacks or has wrong.
    pairs_rotary_rows: bool = False  # The halves of each query and key head are interleaved.
    norm_offset: float = 0.0  # It has been added to the weights of norms.
    interleaves_gate: bool = False  # The model's experts take turns at the gate's rows and the others.
    fits_float16: bool = True  # Whether its activations stay in the range of float16.
    stream_writers: tuple[str, ...] = _WRITERS  # The layers that add to the residual stream.
    stream_readers: tuple[str, ...] = _NORMS  # The norms that lead from that stream to a product.


def _key_heads(keys: Metadata, common: Fields) -> list[int]:
    return keys.by_layer("attention.head_count_kv", common["num_hidden_layers"])


def _llama(keys: Metadata, common: Fields) -> Fields:
    biases = [name for name in keys.file.tensors if name.endswith(".bias")]
    return {
        "mlp_bias": any(".ffn_" in name for name in biases),
        "attention_bias": any(".attn_" in name for name in biases),
    }


def _mistral(keys: Metadata, common: Fields) -> Fields:
    return {"sliding_window": keys.get("attention.sliding_window")}


def _mistral3(keys: Metadata, common: Fields) -> Fields:
    rope = common["rope_parameters"]
    if rope["rope_type"] == "yarn":
        rope |= {name: keys.get(f"rope.scaling.yarn_{name}") for name in ("beta_fast", "beta_slow")}
        rope |= {"mscale": 1.0, "mscale_all_dim": keys.get("rope.scaling.yarn_log_multiplier", 0.0)}
        rope["attention_factor"] /= yarn_gain(rope["factor"], rope["mscale_all_dim"])
    if not (temperature := keys.get("attention.temperature_scale")):
        return {"model_type": "mistral", "sliding_window": None}
    trained = keys.count("rope.scaling.original_context_length", keys.get("context_length"))
    return {
        "rope_parameters": rope
        | {"llama_4_scaling_beta": temperature, "original_max_position_embeddings": trained}
    }


def _windows(keys: Metadata, common: Fields, period: int) -> Fields:
    """Unless the file lists the layers that slide, every so many layers one sees all."""
    layers, slides = common["num_hidden_layers"], keys.get("attention.sliding_window_pattern", period)
    if isinstance(slides, int):
        slides = [not slides or (layer + 1) % slides for layer in range(layers)]
    window = keys.get("attention.sliding_window")
    kinds = ["sliding_attention" if window and is_local else "full_attention" for is_local in slides[:layers]]
    return {"layer_types": kinds} | ({"sliding_window": window} if window else {})


def _gemma(keys: Metadata, common: Fields, rope: Fields) -> Fields:
    return _windows(keys, common, 6) | {
        "rope_parameters": {"full_attention": rope, "sliding_attention": keys.rope("_swa")},
        "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
    }


def _gemma3(keys: Metadata, common: Fields) -> Fields:
    if keys.get("rope.scaling.attn_factor", 1.0) != 1.0:  # It would scale the sliding layers too.
        raise keys.error("rope.scaling.attn_factor", "only 1.0 is supported")
    is_27b = common["num_hidden_layers"] == _GEMMA_27B_LAYERS
    depth = common["hidden_size"] // common["num_attention_heads"] if is_27b else common["head_dim"]
    return _gemma(keys, common, common["rope_parameters"]) | {"query_pre_attn_scalar": depth}


def _gemma4(keys: Metadata, common: Fields) -> Fields:
    tensors, layers = keys.file.tensors, common["num_hidden_layers"]
    if common["rope_parameters"]["rope_type"] != "default":
        raise keys.error("rope.scaling.factor", "only 1.0 is supported")
    fields = _gemma(
        keys, common, common["rope_parameters"] | {"rope_type": "proportional", "partial_rotary_factor": 1.0}
    )
    heads = dict(zip(fields["layer_types"], _key_heads(keys, common), strict=True))
    widths, first_full = (
        keys.by_layer("feed_forward_length", layers),
        fields["layer_types"].index("full_attention"),
    )
    depth = keys.count("attention.key_length_swa")
    keys.refuse_unread(dict.fromkeys(["attention.value_length_swa", "rope.dimension_count_swa"], (depth,)))
    fields |= {
        "head_dim": depth,
        "global_head_dim": common["head_dim"],
        "num_key_value_heads": heads.get("sliding_attention", heads["full_attention"]),
        "num_global_key_value_heads": heads["full_attention"],
        "attention_k_eq_v": not {f"blk.{first_full}.attn_{name}.weight" for name in ("v", "qkv")}
        & tensors.keys(),
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": common["vocab_size"],
    }
    if keys.get("expert_count"):
        fields |= _experts(keys) | {"enable_moe_block": True}
        fields["top_k_experts"] = fields.pop("num_experts_per_tok")
    return fields


def _experts(keys: Metadata) -> Fields:
    return {
        "num_experts": keys.count("expert_count"),
        "num_experts_per_tok": keys.count("expert_used_count"),
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
    }


def _qwen3moe(keys: Metadata, common: Fields) -> Fields:
    return _experts(keys) | {"norm_topk_prob": True}


def _partial_rope(keys: Metadata, common: Fields) -> Fields:
    share = keys.count("rope.dimension_count", common["head_dim"]) / common["head_dim"]
    return common["rope_parameters"] | {"partial_rotary_factor": share}  # type: ignore[no-any-return]


def _qwen35(keys: Metadata, common: Fields) -> Fields:
    layers, interval = range(common["num_hidden_layers"]), keys.count("full_attention_interval", 4)
    recurrent = keys.get("attention.recurrent_layers") or [(layer + 1) % interval for layer in layers]
    sections = {"mrope_section": keys.get("rope.dimension_sections")[:3], "mrope_interleaved": True}
    return {
        "layer_types": ["linear_attention" if recurrent[layer] else "full_attention" for layer in layers],
        "full_attention_interval": interval,
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_num_value_heads": keys.count("ssm.time_step_rank"),
        "linear_value_head_dim": keys.count("ssm.inner_size") // keys.count("ssm.time_step_rank"),
        "rope_parameters": _partial_rope(keys, common) | sections,
    }


def _qwen35moe(keys: Metadata, common: Fields) -> Fields:
    shared = {"shared_expert_intermediate_size": keys.count("expert_shared_feed_forward_length")}
    return _qwen35(keys, common) | _experts(keys) | shared


def _gpt_oss(keys: Metadata, common: Fields) -> Fields:
    experts = _experts(keys)
    return _windows(keys, common, 2) | {
        "num_local_experts": experts["num_experts"],
        "num_experts_per_tok": experts["num_experts_per_tok"],
        "intermediate_size": experts["moe_intermediate_size"],
    }


def _phi3(keys: Metadata, common: Fields) -> Fields:
    """As llama.cpp does, it has no window, and one table of rotary factors for a text of any length."""
    depth = keys.get("attention.key_length") or common["hidden_size"] // common["num_attention_heads"]
    return {
        "head_dim": depth,
        "rope_parameters": _partial_rope(keys, common | {"head_dim": depth}),
        "original_max_position_embeddings": keys.count("context_length"),
        "rope_gain": keys.get("rope.scaling.attn_factor", 1.0),
    }


def _lfm2(keys: Metadata, common: Fields) -> Fields:
    heads = _key_heads(keys, common)
    return {
        "layer_types": ["full_attention" if count else "conv" for count in heads],
        "num_key_value_heads": max(heads),
        "conv_L_cache": keys.count("shortconv.l_cache"),
        "norm_eps": common["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
    }


_LLAMA = Family("llama", MODEL_ARCH.LLAMA, _llama, pairs_rotary_rows=True)
_QWEN35_NAMES = {
    "linear_attn.dt_bias": "ssm_dt.bias",
    "post_attention_layernorm.weight": "post_attention_norm.weight",
}
_GEMMA4_NAMES = {
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
_GPT_OSS_NAMES = {
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
}
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA._replace(model_type="mistral", fields=_mistral),
    "mistral3": _LLAMA._replace(model_type="ministral3", fields=_mistral3),
    "qwen2": Family("qwen2", MODEL_ARCH.QWEN2),
    "qwen3": Family("qwen3", MODEL_ARCH.QWEN3),
    "qwen3moe": Family("qwen3_moe", MODEL_ARCH.QWEN3MOE, _qwen3moe),
    "qwen35": Family("qwen3_5_text", MODEL_ARCH.QWEN35, _qwen35, _QWEN35_NAMES, norm_offset=1.0),
    "qwen35moe": Family("qwen3_5_moe_text", MODEL_ARCH.QWEN35MOE, _qwen35moe, _QWEN35_NAMES, norm_offset=1.0),
    "gemma3": Family(
        "gemma3_text",
        MODEL_ARCH.GEMMA3,
        _gemma3,
        norm_offset=1.0,
        fits_float16=False,
        stream_readers=("input_layernorm", "pre_feedforward_layernorm", "norm"),
    ),
    # Some of its products read the stream with no norm, so that keeps the model's dtype.
    "gemma4": Family(
        "gemma4_text",
        MODEL_ARCH.GEMMA4,
        _gemma4,
        _GEMMA4_NAMES,
        fits_float16=False,
        stream_writers=(),
        stream_readers=(),
    ),
    "gpt-oss": Family(
        "gpt_oss", MODEL_ARCH.GPT_OSS, _gpt_oss, _GPT_OSS_NAMES, interleaves_gate=True, fits_float16=False
    ),
    "phi3": Family("phi3", MODEL_ARCH.PHI3, _phi3),
    "lfm2": Family(
        "lfm2", MODEL_ARCH.LFM2, _lfm2, stream_readers=("operator_norm", "ffn_norm", "embedding_norm")
    ),
}
