"""Moves a model to the device, and packs or splits its weights on the way."""

import operator

import torch
from transformers.pytorch_utils import Conv1D

from ...device.storage import NAME
from ...errors import InvalidArgumentError
from ...ops.gguf_blocks import FORMATS
from ..engine.attachment import speed_up
from .packed import PACKABLE, Heads, Packed, pack, rows_that_fit
from .saving import give_weight

_LAYERS = torch.nn.Linear | torch.nn.Embedding


def optimize_in_place(model: torch.nn.Module, quantize: str | None) -> None:
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgumentError(f"optimize: model is a {type(model).__name__}; expected a torch.nn.Module")
    if quantize is not None and str(quantize).lower() not in PACKABLE:
        raise InvalidArgumentError(f"optimize: quantize is {quantize!r}; expected None, 'q8_0' or 'q4_0'")
    if name := next((name for name, weight in model.named_parameters() if weight.is_meta), None):
        raise InvalidArgumentError(f"optimize: {name} is on the meta device; load the model's weights first")
    formats = {weight.format for weight in model.parameters() if isinstance(weight, Packed) and weight.format}
    if quantize and (others := formats - {quantize.lower()}):
        raise InvalidArgumentError(
            f"optimize: quantize is {quantize!r}, but the model is packed as {', '.join(sorted(others))} "
            "already, and packing twice would lose more than either; load its float weights again"
        )
    _place_weights(model, quantize.lower() if quantize else None)
    model.to(NAME)
    for module in model.modules():  # A wrapper, such as one of peft's, has the model inside.
        speed_up(module)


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
    holders: dict[int, list[tuple[torch.nn.Module, str]]] = {}  # A tied weight has several.
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            holders.setdefault(id(weight), []).append((module, name))
    kept = _weights_in_training(model)
    for places in (places for key, places in holders.items() if key not in kept):
        weight, is_transposed = getattr(*places[0]), _is_transposed(places[0][0])
        if format and all(_can_pack(*place, format) for place in places):
            rows = weight.mT if is_transposed else weight
            placed = upload_packed(pack(rows, format), format, weight.dtype, is_transposed)
        elif _must_be_split(weight) and all(isinstance(module, _LAYERS) for module, _ in places):
            placed = upload_packed(weight.detach(), None, weight.dtype)
        else:
            continue
        frozen = torch.nn.Parameter(placed, requires_grad=False)
        for place in places:
            give_weight(*place, frozen)


def upload_packed(
    rows: torch.Tensor,
    format: str | None,
    dtype: torch.dtype,
    is_transposed: bool = False,
    column_heads: Heads = None,
) -> Packed:
    count = len(rows) if rows.dim() > 2 else rows_that_fit(len(rows), rows.nbytes)
    return Packed([part.to(NAME) for part in rows.split(count)], format, dtype, is_transposed, column_heads)


def _must_be_split(weight: torch.Tensor) -> bool:
    is_matrix = type(weight) is torch.nn.Parameter and weight.dim() == 2
    return is_matrix and rows_that_fit(len(weight), weight.nbytes) < len(weight)


def _is_transposed(module: torch.nn.Module) -> bool:
    return isinstance(module, Conv1D) or getattr(module, "is_transposed", False)


def _can_pack(module: torch.nn.Module, name: str, format: str) -> bool:
    weight = getattr(module, name)
    has_experts = hasattr(module, "is_transposed")  # Transformers marks them so.
    is_layer = name == "weight" and isinstance(module, _LAYERS | Conv1D)
    if not ((is_layer and weight.dim() == 2) or (has_experts and weight.dim() == 3)):
        return False
    if type(weight) is not torch.nn.Parameter or not weight.is_floating_point():
        return False
    width = weight.shape[-2 if _is_transposed(module) else -1]
    renormalizes = getattr(module, "max_norm", None) is not None  # It would write to the weight.
    return weight.numel() > 0 and width % FORMATS[format].weights == 0 and not renormalizes
