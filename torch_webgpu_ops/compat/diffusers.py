"""Patches of diffusers."""

from typing import Any

import torch

from ..device.displaced import has_cuda
from ..device.storage import NAME, is_on_device, is_ours
from ..ops.gguf_blocks import FORMATS
from .table import Theirs, around


@around(
    "diffusers.utils.torch_utils:TorchDeviceBackend._detect_device_type",
    reason="It would take this device from a program that uses CUDA.",
)
def diffusers_beside_cuda(theirs: Theirs[str], *_: object) -> str:
    return "cuda" if has_cuda() else theirs()


@around(
    "diffusers.models.modeling_utils:_caching_allocator_warmup",
    reason="It allocates the whole model as one tensor, which may be past the largest buffer.",
)
def diffusers_warm_up(
    theirs: Theirs[None], model: object, devices: dict[str, object], *args: object, **kwargs: object
) -> None:
    theirs(model, {key: device for key, device in devices.items() if not is_ours(device)}, *args, **kwargs)


@around(
    "diffusers.quantizers.gguf.utils:GGUFLinear.forward_native",
    reason="It would expand the layer's blocks to floats at every step.",
)
def diffusers_gguf(theirs: Theirs[torch.Tensor], layer: Any, x: torch.Tensor) -> torch.Tensor:
    format = getattr(getattr(layer.weight, "quant_type", None), "name", "").lower()
    if format not in FORMATS or not is_on_device(x) or not is_on_device(layer.weight):
        return theirs(layer, x)
    x = x if torch.is_autocast_enabled(NAME) else x.to(layer.compute_dtype)
    bias = None if layer.bias is None else layer.bias.to(x.dtype)
    product: torch.Tensor = torch.ops.webgpu.quantized_matmul(x, layer.weight.as_tensor(), format, bias)
    return product
