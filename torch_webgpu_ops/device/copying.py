"""The ops that copy a tensor: on the device, to it and from it.

Torch resolves a conjugated or negated view before most ops, but leaves it to these.
"""

from typing import Any

import torch
from torch import Tensor

from ..lowering.recorder import require_first_device
from ..lowering.table import aten
from ..runtime.tensors import as_stored, is_block, is_flagged, resolved
from ..torch_private import OpOverload, is_zero_tensor
from .eager import Kernel, eager_kernel
from .storage import NAME, is_on_device
from .transfer import download, upload, upload_into

_clone_here, _copy_here, _convert_here = map(
    eager_kernel, (aten.clone.default, aten.copy_.default, aten._to_copy.default)
)


def _clone(tensor: Tensor, **options: Any) -> Tensor:
    if not is_flagged(tensor):
        return _clone_here(tensor, **options)
    keeps_format = options.get("memory_format") in (None, torch.preserve_format)
    return resolved(tensor) if keeps_format else _clone_here(resolved(tensor), **options)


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
    if is_flagged(target) or is_flagged(source):
        source = source.conj() if target.is_conj() else source
        _copy_here(as_stored(target), resolved(aten._neg_view(source) if target.is_neg() else source))
    else:
        _copy_here(target, source)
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
        return _convert_here(resolved(tensor), **options)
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
