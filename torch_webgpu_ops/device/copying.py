"""The ops that copy a tensor: on the device, to it and from it.

Torch resolves a conjugated or negated view before most ops, but leaves it to these.
"""

from typing import Any

import torch
from torch import Tensor

from ..lowering.recorder import require_first_device
from ..lowering.table import aten
from ..runtime.tensors import is_block, is_flagged
from ..torch_private import OpOverload, is_zero_tensor
from .eager import Kernel, eager_kernel
from .storage import NAME, is_on_device
from .transfer import download, upload, upload_into

_clone_here, _copy_here, _convert_here = map(
    eager_kernel, (aten.clone.default, aten.copy_.default, aten._to_copy.default)
)


def _as_stored(tensor: Tensor) -> Tensor:
    tensor = tensor.conj() if tensor.is_conj() else tensor
    return aten._neg_view(tensor) if tensor.is_neg() else tensor


def _clone(tensor: Tensor, **options: Any) -> Tensor:
    if not is_flagged(tensor):
        return _clone_here(tensor, **options)
    if tensor.is_neg() or options.get("memory_format") not in (None, torch.preserve_format):
        return torch.empty_like(tensor, **options).copy_(tensor)
    return tensor.conj().conj_physical()


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not is_on_device(target):
        return target if target.is_meta else target.copy_(download(source))
    if not isinstance(source, Tensor):
        return target.fill_(source)
    if is_zero_tensor(source):  # It has no memory.
        return target.zero_()
    if not is_on_device(source):
        source = source.cpu()
        if upload_into(target, source):
            return target
        source = upload(source.to(target.dtype))
    if not (is_flagged(target) or is_flagged(source)):
        _copy_here(target, source)
    else:
        values = _as_stored(source)
        values = values if target.is_conj() == source.is_conj() else values.conj_physical()
        _copy_here(_as_stored(target), values if target.is_neg() == source.is_neg() else -values)
    return target


def _to_copy(
    tensor: Tensor, device: torch.device | None = None, non_blocking: bool = False, **options: Any
) -> Tensor:
    """A transfer is done when it returns, so `non_blocking` changes nothing."""
    if device is None and not is_flagged(tensor):
        return _convert_here(tensor, **options)
    require_first_device(device)
    if not is_on_device(tensor):
        return upload(_converted(tensor, torch.device("cpu"), options))
    if device is None or device.type == NAME:
        return _convert_here(tensor.resolve_conj().resolve_neg(), **options)
    if device.type == "meta":
        return torch.empty_like(tensor, device=device, **options)
    return _converted(download(tensor), device, options)


def _converted(tensor: Tensor, device: torch.device, options: dict[str, object]) -> Tensor:
    """Returns the tensor itself if it is as asked, since the transfer makes the copy."""
    keeps_format = options.get("memory_format") in (None, torch.preserve_format)
    as_asked = keeps_format and options.get("dtype") in (None, tensor.dtype)
    if as_asked and tensor.device == device and tensor.layout == torch.strided and is_block(tensor):
        return tensor.resolve_conj().resolve_neg()
    return aten._to_copy.default(tensor, device=device, **options)


KERNELS: dict[OpOverload, Kernel] = {
    aten.clone.default: _clone,
    aten.copy_.default: _copy,
    aten.copy.default: lambda like, source, non_blocking=False: _copy(torch.empty_like(like), source),
    aten._to_copy.default: _to_copy,
}
