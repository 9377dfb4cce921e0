"""Language models. Only this layer knows transformers, and it imports that when first called."""

import functools
import importlib.util
import os
import weakref
from typing import TYPE_CHECKING, TypeVar

import torch

from .. import torch_private
from ..compat import register_device
from ..compat.table import Theirs, around, replaces
from ..errors import WebGPUError

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerFast

    from .conversation import Conversation
    from .weights.quantizer import PackedConfig

Model = TypeVar("Model")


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


@replaces(
    "diffusers.quantizers.auto:AUTO_QUANTIZER_MAPPING",
    reason="It would not know the folder of a packed model, and has no call that adds a quantizer.",
)
def diffusers_quantizer(registry: dict[str, type]) -> object:
    if importlib.util.find_spec("transformers"):
        from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING as configs

        from .weights.diffusers_quantizer import PackedQuantizer
        from .weights.quantizer import METHOD, PackedConfig

        registry[METHOD], configs[METHOD] = PackedQuantizer, PackedConfig  # type: ignore[assignment]
    return registry


@around(
    "accelerate.utils.modeling:set_module_tensor_to_device",
    reason="Its offloading would take the blocks of a packed weight for floats of another shape.",
    is_imported_by_name=True,
)
def accelerate_offload(
    theirs: Theirs[None],
    module: torch.nn.Module,
    tensor_name: str,
    device: int | str | torch.device,
    value: torch.Tensor | None = None,
    *args: object,
    **kwargs: object,
) -> None:
    from .weights.packed import Packed
    from .weights.saving import place_weight

    owner, _, name = tensor_name.rpartition(".")
    holder = functools.reduce(getattr, owner.split(".") if owner else (), module)
    if not isinstance(getattr(holder, name, None), Packed):
        return theirs(module, tensor_name, device, value, *args, **kwargs)
    return place_weight(holder, name, torch.device(device), value)


@around(
    "torch.utils:swap_tensors",
    reason="Module.to swaps packed weights, which it refuses while a compiler has weak references to them.",
)
def packed_swap(theirs: Theirs[None], t1: torch.Tensor, t2: torch.Tensor) -> None:
    try:
        theirs(t1, t2)
    except RuntimeError:
        from .weights.packed import Packed

        if not (isinstance(t1, Packed) and isinstance(t2, Packed) and weakref.getweakrefs(t1)):
            raise
        torch_private.swap_contents(t1, t2)
        t1.__dict__, t2.__dict__ = t2.__dict__, t1.__dict__


def packed_config_class() -> "type[PackedConfig]":
    _prepare("wg.PackedConfig")
    from .weights.quantizer import PackedConfig

    return PackedConfig


def optimize(model: Model, quantize: str | None = None) -> Model:
    """Move a module or a diffusers pipeline to the device, in place, and make any `generate()` fast.

    Weights that do not fit the GPU are streamed from the host.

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
