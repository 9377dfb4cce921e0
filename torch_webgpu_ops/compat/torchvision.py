"""The patches of torchvision."""

from types import ModuleType

import torch

from ..device import vision
from ..device.autocast import KEY
from ..device.storage import NAME, is_on_device
from ..ops.autocast import autocast_kernel, in_float32
from ..runtime.opaque import OpaqueWhenCalled
from ..torch_private import OpOverload
from .table import Theirs, around, replaces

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


@around(
    "torchvision.models.detection.transform:paste_masks_in_image",
    reason="It uses the boxes only as numbers, and would wait for the GPU a dozen times for each.",
)
def torchvision_masks(
    theirs: Theirs[torch.Tensor], masks: torch.Tensor, boxes: torch.Tensor, *args: object, **kwargs: object
) -> torch.Tensor:
    is_plain = is_on_device(boxes) and not torch.jit.is_tracing() and not torch.compiler.is_compiling()
    return theirs(masks, boxes.cpu() if is_plain else boxes, *args, **kwargs)
