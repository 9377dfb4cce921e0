"""Language models. Only this layer knows transformers and gguf, and it imports them when first called."""

import importlib.util
import os
from typing import TYPE_CHECKING, TypeVar

import torch

from .. import torch_private
from ..compat import register_device
from ..errors import WebGPUError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Model = TypeVar("Model", bound=torch.nn.Module)


def _prepare(function: str) -> None:
    for package in ("transformers", "gguf"):
        if importlib.util.find_spec(package) is None:
            raise WebGPUError(f"wg.{function} needs {package}; install torch-webgpu-ops[models]")
    torch_private.require(torch_private.MODELS)
    register_device()


def optimize(model: Model, quantize: str | None = None) -> Model:
    """Move a transformers model to the device, in place, and make its `generate()` fast.

    quantize: "q8_0" or "q4_0" packs the weights of linear layers and embeddings, one at a time.
    """
    _prepare("optimize")
    from .weights.placement import optimize_in_place

    optimize_in_place(model, quantize)
    return model


def load_gguf(path: str | os.PathLike[str], dtype: torch.dtype | None = None) -> "PreTrainedModel":
    """Load a transformers model onto the device, optimized, with the file's weights still packed.

    dtype: the dtype of its activations and its float weights. By default the file's types decide.
    """
    _prepare("load_gguf")
    from .gguf.model import load_model

    return load_model(path, dtype)
