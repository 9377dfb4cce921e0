"""Moves a model to the device, and packs its weights on the way."""

from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from ..device.storage import NAME
from ..errors import InvalidArgumentError
from ..ops.gguf_blocks import FORMATS
from .generation import speed_up
from .packed import PACKABLE, Packed, give_weight, pack


def optimize_in_place(model: Any, quantize: str | None) -> None:
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgumentError(f"optimize: model is a {type(model).__name__}; expected a torch.nn.Module")
    if quantize is not None and str(quantize).lower() not in PACKABLE:
        raise InvalidArgumentError(f"optimize: quantize is {quantize!r}; expected None, 'q8_0' or 'q4_0'")
    if absent := next((name for name, weight in model.named_parameters() if weight.is_meta), None):
        raise InvalidArgumentError(
            f"optimize: {absent} is on the meta device; load the model's weights first"
        )
    if quantize:
        _pack_weights(model, quantize.lower())
    model.to(NAME)
    for module in model.modules():  # A wrapper, such as one of peft's, has the model inside.
        speed_up(module)


def _pack_weights(model: torch.nn.Module, format: str) -> None:
    holders: dict[int, list[Any]] = {}  # A tied weight has several.
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            holders.setdefault(id(weight), []).append(module if name == "weight" else None)
    for modules in holders.values():
        if all(_can_pack(module, format) for module in modules):
            is_transposed, weight = isinstance(modules[0], Conv1D), modules[0].weight
            blocks = pack(weight.t() if is_transposed else weight, format).to(NAME)
            packed = torch.nn.Parameter(
                Packed(blocks, format, weight.dtype, is_transposed), requires_grad=False
            )
            for module in modules:
                give_weight(module, packed)


def _can_pack(module: Any, format: str) -> bool:
    if not isinstance(module, torch.nn.Linear | torch.nn.Embedding | Conv1D):
        return False
    weight = module.weight
    if type(weight) is not torch.nn.Parameter or weight.dim() != 2 or not weight.is_floating_point():
        return False
    width = weight.shape[0 if isinstance(module, Conv1D) else 1]
    renormalizes = getattr(module, "max_norm", None) is not None  # It would write to the weight.
    return weight.numel() > 0 and width % FORMATS[format].weights == 0 and not renormalizes
