"""The ops that every torch device must bring itself: allocate, resize, copy and read."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import InvalidArgumentError
from ..lowering.recorder import require_first_device
from ..lowering.table import aten
from ..runtime.host import is_block
from . import eager
from .cpu_fallback import run_on_cpu
from .storage import NAME, allocate, as_bytes, empty_like, is_on_device, point, span
from .transfer import download, upload, upload_into

KERNELS: dict[Any, Callable[..., Any]] = {}
_CPU_KEYS = torch.DispatchKeySet(torch.DispatchKey.CPU)


def _implements(*ops: Any) -> Callable[[Any], Any]:
    def register(kernel: Any) -> Any:
        KERNELS.update(dict.fromkeys(ops, kernel))
        return kernel

    return register


# The CPU's kernels for these touch no element.
for _op in (
    aten.view,
    aten._reshape_alias,
    aten.unfold,
    aten.view_as_real,
    aten.view_as_complex,
    aten.is_set_to,
):
    KERNELS[_op.default] = functools.partial(_op.default._handle.redispatch_boxed, _CPU_KEYS)

# Models make about as many views as kernels, and changing an alias in place is the cheapest way to one.
KERNELS[aten.as_strided.default] = lambda tensor, *layout: tensor.detach().as_strided_(*layout)
KERNELS[aten.transpose.int] = lambda tensor, first, second: tensor.detach().transpose_(first, second)
KERNELS[aten.t.default] = lambda tensor: tensor.detach().t_()


@_implements(aten.empty.memory_format)
def _empty(
    size: Sequence[int], dtype: Any = None, device: Any = None, memory_format: Any = None, **_: Any
) -> torch.Tensor:
    require_first_device(device)
    return empty_like(torch.empty(size, dtype=dtype, device="meta", memory_format=memory_format))


@_implements(aten.empty_strided.default)
def _empty_strided(
    size: Sequence[int], stride: Sequence[int], dtype: Any = None, device: Any = None, **_: Any
) -> torch.Tensor:
    require_first_device(device)
    return empty_like(torch.empty_strided(size, stride, dtype=dtype, device="meta"))


@_implements(aten.resize_.default)
def _resize(tensor: torch.Tensor, size: Sequence[int], memory_format: Any = None) -> torch.Tensor:
    if list(tensor.shape) == list(size) and memory_format is None:
        return tensor
    model = torch.empty(size, device="meta", memory_format=memory_format)
    return _set(tensor, tensor.untyped_storage(), int(tensor.storage_offset()), size, model.stride())


@_implements(aten.set_.source_Storage_storage_offset)
def _set(
    tensor: torch.Tensor, storage: Any, offset: int, size: Sequence[int], stride: Sequence[int] = ()
) -> torch.Tensor:
    storage = getattr(storage, "_untyped_storage", storage)
    if storage.device.type != NAME:
        raise InvalidArgumentError(
            f"set_: the storage is on {storage.device}; expected one of a {NAME} tensor"
        )
    model = torch.empty_strided(size, stride, device="meta") if stride else torch.empty(size, device="meta")
    if model.numel() and (offset + span(model)) * tensor.itemsize > storage.nbytes():
        # Torch cannot grow such a storage in place, so older views stay on the old one.
        old, storage = as_bytes(storage), allocate((offset + span(model)) * tensor.itemsize)
        if len(old):
            as_bytes(storage)[: len(old)] = old
    point(tensor, storage, offset, size, model.stride())
    return tensor


@_implements(aten.set_.source_Storage)
def _set_whole(tensor: torch.Tensor, storage: Any) -> torch.Tensor:
    return _set(tensor, storage, 0, [storage.nbytes() // tensor.itemsize])


@_implements(aten.set_.source_Tensor)
def _set_like(tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    return _set(tensor, source.untyped_storage(), int(source.storage_offset()), source.shape, source.stride())


@_implements(aten.set_.default)
def _set_empty(tensor: torch.Tensor) -> torch.Tensor:
    return _set_whole(tensor, allocate(0))


def _is_flagged(tensor: torch.Tensor) -> bool:
    """Torch resolves a conjugated or negated view before most ops, but leaves it to copies."""
    return tensor.is_conj() or tensor.is_neg()


@_implements(aten.clone.default)
def _clone(tensor: torch.Tensor, **options: Any) -> Any:
    if _is_flagged(tensor):
        return torch.empty_like(tensor, **options).copy_(tensor)
    return eager.run(aten.clone.default, (tensor,), options)


@_implements(aten.copy_.default)
def _copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if not is_on_device(target):
        return target if target.is_meta else target.copy_(download(source))
    if not isinstance(source, torch.Tensor):
        return target.fill_(source)
    if source._is_zerotensor():  # It has no memory.
        return target.zero_()
    if not is_on_device(source):
        source = source.cpu()
        if upload_into(target, source):
            return target
        source = upload(source.to(target.dtype))
    if _is_flagged(target) or _is_flagged(source):
        run_on_cpu(aten.copy_.default, (target, source), {}, "a view is conjugated or negated")
    else:
        eager.run(aten.copy_.default, (target, source), {})
    return target


@_implements(aten._to_copy.default)
def _to_copy(tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    """A transfer is done when it returns, so `non_blocking` changes nothing."""
    require_first_device(device)
    is_arriving, is_leaving = not is_on_device(tensor), device is not None and device.type != NAME
    if is_arriving:
        return upload(_converted(tensor, torch.device("cpu"), options))
    if is_leaving and device.type == "meta":
        return torch.empty_like(tensor, device=device, **options)
    if is_leaving:
        return _converted(download(tensor), device, options)
    return eager.run(aten._to_copy.default, (tensor.resolve_conj().resolve_neg(),), options)


def _converted(tensor: torch.Tensor, device: torch.device, options: dict[str, Any]) -> Any:
    """The tensor itself if it is as asked, since the transfer makes the copy."""
    as_asked = options.get("dtype") in (None, tensor.dtype) and options.get("memory_format") in (
        None,
        torch.preserve_format,
    )
    if as_asked and tensor.device == device and tensor.layout == torch.strided and is_block(tensor):
        return tensor.resolve_conj().resolve_neg()
    return aten._to_copy.default(tensor, device=device, **options)


@_implements(aten._local_scalar_dense.default)
def _item(tensor: torch.Tensor) -> Any:
    return download(tensor).item()


@_implements(aten.equal.default)
def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


@_implements(aten._assert_async.default, aten._assert_async.msg)
def _assert(condition: torch.Tensor, *message: str) -> None:
    torch._assert_async(download(condition), *message)


@_implements(aten.record_stream.default)
def _record_stream(tensor: torch.Tensor, stream: Any) -> None:
    """There is one stream."""
