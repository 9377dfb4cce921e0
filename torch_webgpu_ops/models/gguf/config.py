"""A GGUF file's metadata as a transformers config, and how each family's tensors differ in the file."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import gguf
from transformers import AutoConfig

from .file import File
from .tokens import special_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_Lookup = Callable[..., Any]  # It is `File.get` for the keys under the architecture's name.


class Family(NamedTuple):
    model_type: str
    names: gguf.MODEL_ARCH
    pairs_rotary_rows: bool = False  # The halves of each query and key head are interleaved.
    norm_offset: float = 0.0  # It has been added to the weights of norms.
    fits_float16: bool = True  # Whether its activations stay in the range of float16.
    norms_before_products: tuple[str, ...] = ("input_layernorm", "post_attention_layernorm", "norm")


FAMILIES = {
    "llama": Family("llama", gguf.MODEL_ARCH.LLAMA, pairs_rotary_rows=True),
    "mistral": Family("mistral", gguf.MODEL_ARCH.LLAMA, pairs_rotary_rows=True),
    "qwen2": Family("qwen2", gguf.MODEL_ARCH.QWEN2),
    "qwen3": Family("qwen3", gguf.MODEL_ARCH.QWEN3),
    "gemma3": Family(
        "gemma3_text",
        gguf.MODEL_ARCH.GEMMA3,
        norm_offset=1.0,
        fits_float16=False,
        norms_before_products=("input_layernorm", "pre_feedforward_layernorm", "norm"),
    ),
}
# The config's name for each key of the file.
_FIELDS = {
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "rope.freq_base": "rope_theta",
}
_REQUIRED = ("block_count", "embedding_length", "feed_forward_length", "attention.head_count")
_DEFAULT_ROPE_BASE = 10000.0
_GEMMA_27B_LAYERS = 62  # The file does not tell that this size scales its queries otherwise.


def architecture_of(file: File) -> str:
    if file.get("split.count", 0) > 1:
        raise file.error("it is one part of several; join them with llama-gguf-split --merge")
    if (name := file.get("general.architecture")) not in list(FAMILIES):
        raise file.error(f"its architecture is {name!r}; expected one of {', '.join(FAMILIES)}")
    if file.get(f"{name}.expert_count"):
        cause = f"{name}.expert_count makes it a mixture of experts, which cannot be loaded from GGUF"
        raise file.error(cause)
    if file.get("prism.hadamard.version") is not None:
        raise file.error("prism.hadamard.version says that its weights are rotated, which is not supported")
    return name


def config_of(file: File, architecture: str) -> "PreTrainedConfig":
    def get(key: str, default: object = None) -> Any:
        return file.get(f"{architecture}.{key}", default)

    optional = ["attention.head_count_kv"] if get("attention.head_count_kv") is not None else []
    for key in (*_REQUIRED, *optional):
        if type(get(key)) is not int or get(key) < 1:
            raise file.error(f"{architecture}.{key} is {get(key)!r}; expected a positive integer")
    if "token_embd.weight" not in file.tensors or get("block_count") > len(file.tensors):
        raise file.error("it lacks token_embd.weight or the tensors of its blocks")
    fields = {name: get(key) for key, name in _FIELDS.items() if get(key) is not None}
    heads = fields["num_attention_heads"]
    depth = get("attention.key_length") or get("rope.dimension_count") or fields["hidden_size"] // heads
    vocabulary_size = int(file.tensors["token_embd.weight"].shape[-1])
    for key, allowed in _supported_values(get, architecture, depth).items():
        if (value := get(key)) is not None and not any(_is_near(value, other) for other in allowed):
            raise file.error(f"{architecture}.{key} is {value!r}; only {allowed[0]!r} is supported")
    if type(get("attention.layer_norm_rms_epsilon")) is not float:
        raise file.error(f"it lacks {architecture}.attention.layer_norm_rms_epsilon")
    fields |= {
        "head_dim": depth,
        "num_key_value_heads": fields.get("num_key_value_heads", heads),
        "vocab_size": vocabulary_size,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "rope_parameters": _rope(file, get, fields.pop("rope_theta", _DEFAULT_ROPE_BASE)),
        **special_tokens(file, vocabulary_size),
    }
    if architecture == "llama":
        fields["mlp_bias"] = "blk.0.ffn_up.bias" in file.tensors
    if architecture == "mistral":
        fields["sliding_window"] = get("attention.sliding_window")
    elif architecture != "qwen2":
        fields["attention_bias"] = "blk.0.attn_q.bias" in file.tensors
    if architecture == "gemma3":
        local = {"rope_type": "default", "rope_theta": get("rope.freq_base_swa", _DEFAULT_ROPE_BASE)}
        is_27b = fields["num_hidden_layers"] == _GEMMA_27B_LAYERS
        fields |= {
            "rope_parameters": {"full_attention": fields["rope_parameters"], "sliding_attention": local},
            "query_pre_attn_scalar": fields["hidden_size"] // heads if is_27b else depth,
            "final_logit_softcapping": get("final_logit_softcapping") or None,
            "layer_types": _layer_types(get),
        }
        if (window := get("attention.sliding_window")) is not None:
            fields["sliding_window"] = window
    return AutoConfig.for_model(FAMILIES[architecture].model_type, **fields)


def _is_near(value: object, other: float) -> bool:
    return isinstance(value, int | float) and math.isclose(value, other, rel_tol=1e-6)


def _yarn_gain(get: _Lookup) -> float | None:
    """Returns what YaRN multiplies queries and keys by, if the file uses it."""
    factor = get("rope.scaling.factor") or get("rope.scale_linear") or 1.0
    return 1 + 0.1 * math.log(factor) if get("rope.scaling.type") == "yarn" and factor > 1 else None


def _supported_values(get: _Lookup, architecture: str, depth: int) -> dict[str, tuple[float, ...]]:
    """Lists the allowed values of the keys that change the result but have no field in the config."""
    depths = "attention.value_length attention.key_length_swa attention.value_length_swa rope.dimension_count"
    supported: dict[str, tuple[float, ...]] = {
        **dict.fromkeys([*depths.split(), "rope.dimension_count_swa"], (depth,)),
        "attention.causal": (True,),
        "embedding_length_out": (get("embedding_length"), 0),
        "nextn_predict_layers": (0,),
    }
    gain = _yarn_gain(get)
    if gain is None or architecture == "gemma3":
        supported["rope.scaling.attn_factor"] = (1.0,)
    if gain is not None:  # Converters write these, and llama.cpp passes over them, so either may be meant.
        supported["rope.scaling.yarn_beta_fast"] = (32.0,)
        supported["rope.scaling.yarn_beta_slow"] = (1.0,)
        supported["rope.scaling.yarn_attn_factor"] = (gain, 1.0)
        supported["rope.scaling.yarn_ext_factor"] = (1.0, -1.0)
        supported["rope.scaling.yarn_log_multiplier"] = (0.0,)
    return supported


def _layer_types(get: _Lookup) -> list[str]:
    count, slides = get("block_count"), get("attention.sliding_window_pattern", 6)
    if isinstance(slides, int):  # Every so many layers, one sees all.
        slides = [not slides or (layer + 1) % slides for layer in range(count)]
    has_window = bool(get("attention.sliding_window"))
    return ["sliding_attention" if has_window and is_local else "full_attention" for is_local in slides]


def _rope(file: File, get: _Lookup, base: float) -> dict[str, object]:
    factor = get("rope.scaling.factor") or get("rope.scale_linear") or 1.0
    kind = get("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise file.error(f"rope.scaling.type is {kind!r}; expected none, linear or yarn")
    if kind == "none" or factor == 1:
        return {"rope_type": "default", "rope_theta": base}
    rope = {"rope_type": kind, "rope_theta": base, "factor": factor}
    if kind == "yarn":
        trained_length = get("rope.scaling.original_context_length", get("context_length"))
        rope["original_max_position_embeddings"] = trained_length
        rope["attention_factor"] = (_yarn_gain(get) or 1.0) * get("rope.scaling.attn_factor", 1.0)
    return rope
