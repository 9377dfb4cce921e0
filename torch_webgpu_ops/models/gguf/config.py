"""A GGUF file's metadata as the configs of transformers."""

from typing import TYPE_CHECKING

from transformers import AutoConfig

from .families import FAMILIES, Fields
from .file import File
from .metadata import Metadata, yarn_gain
from .tokens import special_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_UNSET = object()  # The config has its own default, or no such field.
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def architecture_of(file: File) -> str:
    if (name := file.get("general.architecture")) not in list(FAMILIES):
        raise file.error(f"its architecture is {name!r}; expected one of {', '.join(FAMILIES)}")
    if file.get("prism.hadamard.version") is not None:
        raise file.error("prism.hadamard.version says that its weights are rotated, which is not supported")
    return name


def config_of(file: File, architecture: str) -> "PreTrainedConfig":
    keys, family = Metadata(file, architecture), FAMILIES[architecture]
    common = _common_fields(keys)
    fields = common | family.fields(keys, common)
    if not fields["num_key_value_heads"]:
        raise keys.error("attention.head_count_kv", "expected a positive integer")
    keys.refuse_unread(_harmless_values(common))
    # Some configs want a width that the heads divide, though their models need none such.
    width, heads = fields["hidden_size"], fields["num_attention_heads"]
    fields = {name: value for name, value in fields.items() if value is not _UNSET}
    config = AutoConfig.for_model(
        **{"model_type": family.model_type, **fields, "hidden_size": width // heads * heads}
    )
    config.hidden_size = width
    return config


def _common_fields(keys: Metadata) -> Fields:
    file = keys.file
    if "token_embd.weight" not in file.tensors or keys.count("block_count") > len(file.tensors):
        raise file.error("it lacks token_embd.weight or the tensors of its blocks")
    if type(epsilon := keys.get("attention.layer_norm_rms_epsilon")) is not float:
        raise file.error(f"it lacks {keys.architecture}.attention.layer_norm_rms_epsilon")
    width, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    vocabulary_size, key_heads = (
        file.tensors["token_embd.weight"].shape[0],
        keys.get("attention.head_count_kv", heads),
    )
    rotated = file.get(
        f"{keys.architecture}.rope.dimension_count"
    )  # Only a family may say that it follows this.
    return {
        "num_hidden_layers": keys.count("block_count")
        - keys.get("nextn_predict_layers", 0),  # The last only draft.
        "hidden_size": width,
        "intermediate_size": keys.get("feed_forward_length", _UNSET),
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads if type(key_heads) is int else None,
        "head_dim": keys.get("attention.key_length") or rotated or width // heads,
        "max_position_embeddings": keys.get("context_length", _UNSET),
        "rms_norm_eps": epsilon,
        "rope_parameters": keys.rope(),
        "vocab_size": vocabulary_size,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        **special_tokens(file, vocabulary_size),
    }


def _harmless_values(common: Fields) -> dict[str, tuple[float, ...]]:
    """Lists the keys that change the result, each with the values at which it need not be followed."""
    depths = "attention.value_length attention.key_length_swa attention.value_length_swa rope.dimension_count"
    harmless: dict[str, tuple[float, ...]] = {
        **dict.fromkeys([*depths.split(), "rope.dimension_count_swa"], (common["head_dim"],)),
        **dict.fromkeys(["expert_count", "attention.temperature_scale"], (0,)),
        "attention.causal": (True,),
        "embedding_length_out": (common["hidden_size"], 0),
        "expert_weights_scale": (1.0, 0.0),
        "rope.scaling.attn_factor": (1.0,),
    }
    # Converters write these, and llama.cpp passes over them, so either may be meant.
    if (rope := common["rope_parameters"])["rope_type"] == "yarn":
        harmless["rope.scaling.yarn_beta_fast"] = (32.0,)
        harmless["rope.scaling.yarn_beta_slow"] = (1.0,)
        harmless["rope.scaling.yarn_attn_factor"] = (yarn_gain(rope["factor"]), 1.0)
        harmless["rope.scaling.yarn_ext_factor"] = (1.0, -1.0)
        harmless["rope.scaling.yarn_log_multiplier"] = (0.0,)
    return harmless


def generation_defaults(file: File) -> Fields:
    """Returns the fields of a generation config. A file that says how to sample means that to be done."""
    defaults = {name: file.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    is_greedy = defaults["temperature"] == 0 or defaults["top_k"] == 1
    penalty = {"repetition_penalty": defaults.pop("repetition_penalty")}
    sampling = {
        name: max(value, 0) for name, value in defaults.items() if value is not None and not is_greedy
    }
    others = penalty | {
        "suppress_tokens": file.get("tokenizer.ggml.suppress_tokens"),
        "do_sample": bool(sampling),
    }
    return sampling | {name: value for name, value in others.items() if value}
