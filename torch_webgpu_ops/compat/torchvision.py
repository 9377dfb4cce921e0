"""The patch of torchvision."""

from typing import Any

import torch

from ..device.autocast import KEY
from ..device.storage import NAME
from ..ops.autocast import autocast_kernel, in_float32
from ..runtime.opaque import OpaqueWhenCalled
from .table import replaces

_OPS = "deform_conv2d nms ps_roi_align ps_roi_pool roi_align roi_pool".split()
_library = torch.library.Library("torchvision", "IMPL")


def _in_float32(op: Any, first: torch.Tensor, *args: Any) -> Any:
    """The features come back in the dtype that they had."""
    results = autocast_kernel(op, in_float32, NAME, first, *args)
    if torch.is_tensor(results):
        return results.to(first.dtype) if results.is_floating_point() else results
    return results[0].to(first.dtype), *results[1:]


@replaces("torchvision:ops", reason="It has rules of autocast only for the devices that it knows.")
def torchvision_autocast(module: Any) -> Any:
    for op in (
        getattr(torch.ops.torchvision, name).default for name in _OPS if hasattr(torch.ops.torchvision, name)
    ):
        _library.impl(op, OpaqueWhenCalled(_in_float32, op), KEY)
    return module
