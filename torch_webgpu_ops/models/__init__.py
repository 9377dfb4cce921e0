"""Language models. Only this layer knows transformers, and it imports that when first called."""

import importlib.util
import os
from typing import TYPE_CHECKING, TypeVar

import torch

from .. import torch_private
from ..compat import register_device
from ..compat.table import replaces
from ..errors import WebGPUError

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerFast

    from .conversation import Conversation
    from .weights.quantizer import PackedConfig

Model = TypeVar("Model", bound=torch.nn.Module)


def _require_transformers(function: str) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise WebGPUError(f"{function} needs transformers; install torch-webgpu-ops[models]")


def _prepare(function: str) -> None:
    _require_transformers(function)
    torch_private.require(torch_private.MODELS)
    register_device()


@replaces(
    "transformers.quantizers.auto:AUTO_QUANTIZER_MAPPING",
    reason="It would not know the folder of a packed model, so our quantizer joins its registry.",
)
def transformers_quantizer(registry: object) -> object:
    importlib.import_module(".weights.quantizer", __name__)
    return registry


def packed_config_class() -> "type[PackedConfig]":
    _prepare("wg.PackedConfig")
    from .weights.quantizer import PackedConfig

    return PackedConfig


def optimize(model: Model, quantize: str | None = None) -> Model:
    """Move a transformers model to the device, in place, and make its `generate()` fast.

    quantize: a format such as "q8_0" or "q4_k" packs linear layers and embeddings, one at a time.
    """
    _prepare("wg.optimize")
    from .weights.placement import optimize_in_place

    optimize_in_place(model, quantize)
    return model


def load_gguf(path: str | os.PathLike[str], dtype: torch.dtype | None = None) -> "PreTrainedModel":
    """Load a transformers model onto the device, optimized, with the file's weights still packed.

    path: a file, any part of a split one, or "owner/repo/file.gguf" on the Hugging Face hub.
    dtype: the dtype of its activations and its float weights. By default the file's types decide.
    """
    _prepare("wg.load_gguf")
    from .gguf.model import load_model

    return load_model(path, dtype)


def load_gguf_tokenizer(path: str | os.PathLike[str]) -> "PreTrainedTokenizerFast":
    """Load the tokenizer of a GGUF file, with its chat template. It gives llama.cpp's tokens."""
    _require_transformers("wg.load_gguf_tokenizer")
    from .gguf.tokenizer import load_tokenizer

    return load_tokenizer(path)


def start_conversation(name: str, quantize: str | None, system: str | None) -> "Conversation":
    _prepare("torch-webgpu chat")
    from .conversation import Conversation, load

    return Conversation(*load(name, quantize), system)
