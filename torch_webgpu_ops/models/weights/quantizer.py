"""Packing as one of transformers' quantizers: while loading, and from a folder that holds blocks.

Transformers may be half imported when this registers itself, so what needs all of it is imported late.
"""

import enum
from typing import Any, cast

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...compat import register_device
from ...device.storage import NAME, is_ours
from ...errors import InvalidArgumentError
from ...ops.gguf_blocks import FORMATS
from .encoders import checked_format, pack
from .holders import holder_at, holders_of, is_transposed, packing_of
from .packed import Packed
from .saving import give_weight, require_shape

METHOD = "webgpu_packed"
_TRAINED_LENGTH = "original_max_position_embeddings"


class _Method(enum.StrEnum):
    """Diffusers asks a method's name for its `value`."""

    PACKED = METHOD


@register_quantization_config(METHOD)
class PackedConfig(QuantizationConfigMixin):
    """Makes `from_pretrained` pack linear layers, embeddings and experts as it loads them.

    format: as `quantize` of `wg.optimize`.
    weights: `save_pretrained` notes here how each weight is packed.
    """

    def __init__(
        self, format: str | None = "q8_0", weights: dict[str, Any] | None = None, quant_method: str = METHOD
    ) -> None:
        register_device()
        self.quant_method: Any = _Method(quant_method)
        self.format = format if weights is not None else checked_format("PackedConfig: format", format)
        self.weights = weights


def _key(model: Any, path: str) -> str:
    """A model with another head, or with none, finds its weights by this."""
    return path.removeprefix(f"{model.base_model_prefix}.")


@register_quantizer(METHOD)
class PackedQuantizer(HfQuantizer):
    """Tensors are loaded on the CPU, where they need not fit a buffer. They move once all are blocks."""

    quantization_config: PackedConfig

    def is_serializable(self, *args: object, **kwargs: object) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True

    def update_device_map(self, device_map: Any) -> None:
        devices = list(device_map.values()) if isinstance(device_map, dict) else [NAME]
        self._stays_on_host = set(map(str, devices)) == {"cpu"}
        if not self._stays_on_host and not all(is_ours(device) for device in devices):
            raise InvalidArgumentError(
                f"device_map is {device_map}; a packed model lies on {NAME} or the CPU"
            )

    def _process_model_before_weight_loading(self, model: Any, **options: object) -> None:
        config = self.quantization_config
        self._blanks = dict(model.named_parameters(remove_duplicate=False))
        self._packings = config.weights or {}
        if not self.pre_quantized:
            wanted = checked_format("PackedConfig: format", config.format)
            formats = {path: packing_of(*holder_at(model, path), wanted) for path in self._blanks}
            self._packings = {_key(model, path): {"format": it} for path, it in formats.items() if it}

    def param_needs_quantization(self, model: Any, param_name: str, **options: object) -> bool:
        return _key(model, param_name) in self._packings

    def get_quantize_ops(self) -> "_Packer":
        return _Packer(self._packings)

    def _process_model_after_weight_loading(self, model: Any, **options: object) -> None:
        from .placement import optimize_in_place

        paths = {module: f"{path}." if path else "" for path, module in model.named_modules()}
        for places in holders_of(model).values():
            names = [paths[module] + name for module, name in places]
            path = next((name for name in names if self.param_needs_quantization(model, name)), None)
            if path and (blocks := model.get_parameter(path)).dtype == torch.uint8:
                weight = torch.nn.Parameter(self._packed(model, path, blocks), requires_grad=False)
                for place in places:
                    give_weight(*place, weight)
        del self._blanks
        if not self._stays_on_host:
            optimize_in_place(model, None)

    def _packed(self, model: Any, path: str, blocks: torch.Tensor) -> Packed:
        blank, packing = self._blanks[path], self._packings[_key(model, path)]
        if (format := packing.get("format")) not in list(FORMATS):
            raise InvalidArgumentError(
                f"{path} is packed as {format!r}; expected one of {', '.join(FORMATS)}"
            )
        heads = tuple(packing.get("column_heads", ())) or None
        weight = Packed(
            [blocks.detach()], format, blank.dtype, is_transposed(holder_at(model, path)[0]), heads
        )
        require_shape(weight, blank.shape, path)
        return weight

    def get_state_dict_and_metadata(self, model: Any, *args: object, **kwargs: object) -> tuple[None, Any]:
        """Transformers calls this before it saves, so the config tells what the weights are by now."""
        from ...transformers_private import keep_own_names_when_saved

        packings = {
            _key(model, path): {"format": weight.format}
            | ({"column_heads": weight.column_heads} if weight.column_heads else {})
            for path, weight in model.named_parameters(remove_duplicate=False)
            if isinstance(weight, Packed) and weight.format
        }
        model.config.quantization_config = PackedConfig(self.quantization_config.format, packings)
        keep_own_names_when_saved(model)
        return None, {}

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        for places in holders_of(model).values():
            if isinstance(weight := getattr(*places[0]), Packed):
                rows = cast(Packed, weight.to(dtype)).unpacked()
                floats = rows if len(rows.parts) > 1 else rows.expanded().contiguous()
                parameter = torch.nn.Parameter(floats, requires_grad=floats is not rows)
                for place in places:
                    give_weight(*place, parameter)
        rope = getattr(model.config, "rope_parameters", None) or {}
        if _TRAINED_LENGTH in rope and hasattr(model.config, _TRAINED_LENGTH):
            # A model from a GGUF file hides this from its own loop, and llama.cpp's converter needs it.
            setattr(model.config, _TRAINED_LENGTH, rope[_TRAINED_LENGTH])
        return model.to(dtype)


class _Packer:
    """One of transformers' conversions: it takes tensors by their names in the model."""

    def __init__(self, packings: dict[str, Any]) -> None:
        self._packings = packings

    def convert(self, tensors: dict[str, Any], model: Any, **options: object) -> dict[str, torch.Tensor]:
        converted = {path: it[0] if isinstance(it, list) else it for path, it in tensors.items()}
        for path, weight in converted.items():
            if packing := self._packings.get(_key(model, path)):
                rows = weight.mT if is_transposed(holder_at(model, path)[0]) else weight
                converted[path] = pack(rows, packing["format"])
        return converted


def attach_quantizer(model: Any, format: str | None) -> None:
    """Gives `save_pretrained` and `dequantize` to a model that was packed after it had been loaded."""
    if getattr(model, "hf_quantizer", None) is None:
        model.hf_quantizer = PackedQuantizer(PackedConfig(format, {}))
