"""Moves a model or a pipeline to the device, and packs, splits or pages its weights on the way."""

import operator

import torch
from transformers import PreTrainedModel

from ...compat.table import patch_layers
from ...device.paging import modules_of, move, tensors_of, working_sets
from ...errors import InvalidArgumentError
from ...gpu.paging import WorkingSet
from ...lowering.table import FLOAT8_DTYPES
from ..engine.attachment import speed_up
from .encoders import checked_format, formats_for, pack
from .holders import LAYERS, holders_of, is_transposed, packing_of
from .packed import Packed, rows_that_fit, stored_parts, upload_packed
from .quantizer import PackedConfig, attach_quantizer
from .saving import give_weight


def optimize_in_place(model: object, quantize: str | None) -> None:
    if not (modules := modules_of(model)):
        expected = "a torch.nn.Module, or a pipeline of diffusers'"
        raise InvalidArgumentError(f"optimize: model is a {type(model).__name__}; expected {expected}")
    format = None if quantize is None else checked_format("optimize: quantize", quantize)
    for module in modules.values():
        _require_fit(module, format)
    kept = set[int]().union(*map(_weights_in_training, modules.values()))
    for module in modules.values():
        _pack_weights(module, format, kept)
    owners = working_sets({name: _bytes_on_host(module) for name, module in modules.items()})
    for name, module in modules.items():
        _upload_packed_weights(module, owners.get(name))
        move(module, owners.get(name), kept)
        _attach(module, format)


def _require_fit(model: torch.nn.Module, format: str | None) -> None:
    if name := next((name for name, weight in model.named_parameters() if weight.is_meta), None):
        raise InvalidArgumentError(f"optimize: {name} is on the meta device; load the model's weights first")
    if format and (others := _formats_in(model) - set(formats_for(format))):
        raise InvalidArgumentError(
            f"optimize: quantize is {format!r}, but the model is packed as {', '.join(sorted(others))} "
            "already, and packing twice would lose more than either; load its float weights again"
        )


def _attach(model: torch.nn.Module, format: str | None) -> None:
    for module in model.modules():  # A wrapper, such as one of peft's, has the model inside.
        patch_layers(type(module).__module__)
        speed_up(module)
        if isinstance(module, PreTrainedModel) and _formats_in(module):
            attach_quantizer(module, format)
        elif format and hasattr(module, "register_to_config") and _formats_in(module):  # It is diffusers'.
            module.register_to_config(quantization_config=PackedConfig(format).to_dict())  # type: ignore[operator]


def _bytes_on_host(model: torch.nn.Module) -> int:
    return sum(part.nbytes for part in stored_parts(tensors_of(model)) if part.is_cpu)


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


def _give(places: list[tuple[torch.nn.Module, str]], weight: Packed) -> None:
    frozen = torch.nn.Parameter(weight, requires_grad=False)
    for place in places:
        give_weight(*place, frozen)


def _pack_weights(model: torch.nn.Module, format: str | None, kept: set[int]) -> None:
    """Replaces the weights that are to be packed, to stay in float8 or to be split. They do not move yet."""
    for places in (places for key, places in holders_of(model).items() if key not in kept):
        weight, transposes = getattr(*places[0]), is_transposed(places[0][0])
        packings = {format and packing_of(*place, format) for place in places}
        if len(packings) == 1 and (packing := packings.pop()):
            blocks = pack(weight.mT if transposes else weight, packing)
            packed = Packed([blocks], packing, weight.dtype, transposes)
            _give(places, packed if weight.is_cpu else _uploaded(packed, None))
        elif _must_be_wrapped(weight) and all(isinstance(module, LAYERS) for module, _ in places):
            _give(places, Packed([weight.detach()], None, weight.dtype))


def _uploaded(weight: Packed, owner: WorkingSet | None) -> Packed:
    rows = weight.parts[0] if len(weight.parts) == 1 else torch.cat(weight.parts)
    return upload_packed(rows, weight.format, weight.dtype, weight.is_transposed, weight.column_heads, owner)


def _upload_packed_weights(model: torch.nn.Module, owner: WorkingSet | None) -> None:
    for places in holders_of(model).values():
        if isinstance(weight := getattr(*places[0]), Packed) and weight.is_cpu:
            _give(places, _uploaded(weight, owner))


def _must_be_wrapped(weight: torch.Tensor) -> bool:
    is_matrix = type(weight) is torch.nn.Parameter and weight.dim() == 2
    return is_matrix and (
        weight.dtype in FLOAT8_DTYPES or rows_that_fit(len(weight), weight.nbytes) < len(weight)
    )
