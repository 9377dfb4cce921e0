"""The patches of torchvision."""

from types import ModuleType

import torch

from ..device import vision
from ..device.autocast import KEY
from ..device.storage import NAME
from ..ops.autocast import autocast_kernel, in_float32
from ..runtime.opaque import OpaqueWhenCalled
from ..torch_private import OpOverload
from .table import replaces

_OPS = "deform_conv2d nms ps_roi_align ps_roi_pool roi_align roi_pool".split()
_library = torch.library.Library("torchvision", "IMPL")


def _in_float32(op: OpOverload, first: torch.Tensor, *args: object) -> object:
    """Runs the op in float32, and gives the features back in the dtype that they had."""
    results = autocast_kernel(op, in_float32, NAME, first, *args)
    if torch.is_tensor(results):
        return results.to(first.dtype) if results.is_floating_point() else results
    return results[0].to(first.dtype), *results[1:]


@replaces("torchvision:ops", reason="It has rules of autocast only for the devices that it knows.")
def torchvision_autocast(module: ModuleType) -> ModuleType:
    ops = torch.ops.torchvision
    for op in (getattr(ops, name).default for name in _OPS if hasattr(ops, name)):
        _library.impl(op, OpaqueWhenCalled(_in_float32, op), KEY)
    return module


@replaces("torchvision:ops", reason="Its ops can get kernels only after it has defined them.")
def torchvision_kernels(module: ModuleType) -> ModuleType:
    vision.register()
    return module
