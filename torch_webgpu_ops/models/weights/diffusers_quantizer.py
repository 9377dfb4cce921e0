"""Packing as one of diffusers' quantizers: while loading, and from a folder that holds blocks."""

from typing import Any

import torch
from diffusers.quantizers.base import DiffusersQuantizer

from .encoders import checked_format, pack
from .holders import holder_at, packing_of
from .packed import Packed
from .saving import give_weight, require_shape


class PackedQuantizer(DiffusersQuantizer):
    """A folder holds floats for a weight that was trained, or has taken a LoRA in."""

    is_serializable = is_trainable = is_compileable = True
    use_keep_in_fp32_modules = True

    def _packing(self, model: torch.nn.Module, path: str) -> str | None:
        wanted = checked_format("PackedConfig: format", self.quantization_config.format)  # type: ignore[attr-defined]
        return packing_of(*holder_at(model, path), wanted)

    def update_torch_dtype(self, torch_dtype: torch.dtype | None) -> torch.dtype:
        """Without a dtype, diffusers would turn the blocks' bytes into floats."""
        return torch_dtype or torch.get_default_dtype()

    def check_if_quantized_param(  # type: ignore[override]
        self, model: Any, value: torch.Tensor, path: str, *_: Any, **__: Any
    ) -> bool:
        return (value.dtype == torch.uint8 or not self.pre_quantized) and bool(self._packing(model, path))

    def create_quantized_param(  # type: ignore[override]
        self, model: Any, value: torch.Tensor, path: str, device: Any, *_: Any, dtype: Any = None, **__: Any
    ) -> None:
        format, blank = self._packing(model, path), model.get_parameter(path)
        assert format
        blocks = value if self.pre_quantized else pack(value, format)
        weight = Packed([blocks.to(device)], format, dtype or blank.dtype)
        require_shape(weight, blank.shape, path)
        give_weight(*holder_at(model, path), torch.nn.Parameter(weight, requires_grad=False))

    def _process_model_before_weight_loading(self, model: Any, **options: object) -> None:
        model.register_to_config(quantization_config=self.quantization_config.to_dict())

    def _process_model_after_weight_loading(self, model: Any, **options: object) -> None:
        pass
