"""Moves a model to the device, and packs or splits its weights on the way."""

import operator

import torch
from transformers import PreTrainedModel

from ...compat.table import patch_layers
from ...device.storage import NAME
from ...errors import InvalidArgumentError
from ..engine.attachment import speed_up
from .encoders import checked_format, formats_for, pack
from .holders import LAYERS, holders_of, is_transposed, packing_of
from .packed import Packed, rows_that_fit, upload_packed
from .quantizer import attach_quantizer
from .saving import give_weight


def optimize_in_place(model: torch.nn.Module, quantize: str | None) -> None:
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgumentError(f"optimize: model is a {type(model).__name__}; expected a torch.nn.Module")
    format = None if quantize is None else checked_format("optimize: quantize", quantize)
    if name := next((name for name, weight in model.named_parameters() if weight.is_meta), None):
        raise InvalidArgumentError(f"optimize: {name} is on the meta device; load the model's weights first")
    if format and (others := _formats_in(model) - set(formats_for(format))):
        raise InvalidArgumentError(
            f"optimize: quantize is {quantize!r}, but the model is packed as {', '.join(sorted(others))} "
            "already, and packing twice would lose more than either; load its float weights again"
        )
    _place_weights(model, format)
    model.to(NAME)
    for module in model.modules():  # A wrapper, such as one of peft's, has the model inside.
        patch_layers(type(module).__module__)
        speed_up(module)
        if isinstance(module, PreTrainedModel) and _formats_in(module):
            attach_quantizer(module, format)


def _formats_in(model: torch.nn.Module) -> set[str]:
    return {weight.format for weight in model.parameters() if isinstance(weight, Packed) and weight.format}


def _weights_in_training(model: torch.nn.Module) -> set[int]:
    """Returns the ids of what peft adds or is to save, and of all that trains if most is frozen."""
    kept: set[int] = set()
    for module in model.modules():
        for name in getattr(module, "adapter_layer_names", ()):
            kept.update(map(id, operator.attrgetter(name)(module).parameters()))
        if isinstance(getattr(module, "prompt_encoder", None), torch.nn.Module):
            kept.update(map(id, module.get_submodule("prompt_encoder").parameters()))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    is_mostly_frozen = 2 * sum(map(torch.numel, trained)) < sum(map(torch.numel, model.parameters()))
    return kept | set(map(id, trained if is_mostly_frozen else ()))


def _place_weights(model: torch.nn.Module, format: str | None) -> None:
    """Uploads the weights that are to be packed or split. The others move later, as they are."""
    kept = _weights_in_training(model)
    for places in (places for key, places in holders_of(model).items() if key not in kept):
        weight, transposes = getattr(*places[0]), is_transposed(places[0][0])
        packings = {format and packing_of(*place, format) for place in places}
        if len(packings) == 1 and (packing := packings.pop()):
            blocks = pack(weight.mT if transposes else weight, packing)
            placed = upload_packed(blocks, packing, weight.dtype, transposes)
        elif _must_be_split(weight) and all(isinstance(module, LAYERS) for module, _ in places):
            placed = upload_packed(weight.detach(), None, weight.dtype)
        else:
            continue
        frozen = torch.nn.Parameter(placed, requires_grad=False)
        for place in places:
            give_weight(*place, frozen)


def _must_be_split(weight: torch.Tensor) -> bool:
    is_matrix = type(weight) is torch.nn.Parameter and weight.dim() == 2
    return is_matrix and rows_that_fit(len(weight), weight.nbytes) < len(weight)
