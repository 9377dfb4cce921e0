"""Moves bytes between CPU tensors and device tensors."""

from collections.abc import Callable, Sequence

import torch

from ..gpu.context import current_gpu
from ..gpu.paging import Page
from ..gpu.pool import Buffer
from ..runtime.tensors import is_block, is_flagged
from ..runtime.transfers import empty_result
from ..torch_private import is_zero_tensor, set_conj, set_neg
from .storage import buffer_of, empty_like, span

_WORD = 4


def read_bytes(tensor: torch.Tensor, first: int, count: int) -> torch.Tensor:
    """Waits for queued work, and returns bytes of the tensor's storage."""
    gpu, data = current_gpu(), empty_result([count], torch.uint8)
    with gpu.lock:
        buffer = buffer_of(tensor)
        if type(page := buffer.handle) is Page and not page.resident:
            known = page.bytes_on_host()[first : first + count]
            data[: len(known)] = known
        else:
            gpu.faults.download([((getattr(page, "resident", None) or buffer).handle, first, data)])
    return data


def start_download(
    sources: Sequence[tuple[Buffer, int]], shape: Sequence[int], dtype: torch.dtype
) -> Callable[[], torch.Tensor]:
    """Starts to read contiguous tensors that are alike, each from a buffer and an offset.

    The function returned gives them stacked, and waits only for the work queued by now.
    """
    gpu, host = current_gpu(), torch.empty((len(sources), *shape), dtype=dtype, device="cpu")
    parts = zip(sources, host.unbind(), strict=True)
    with gpu.lock:
        land = gpu.faults.start_download(
            [(at.handle, offset * dtype.itemsize, row) for (at, offset), row in parts]
        )

    def finish() -> torch.Tensor:
        with gpu.lock:
            land()
        return host

    return finish


def write_bytes(tensor: torch.Tensor, first: int, data: torch.Tensor) -> None:
    """Writes whole words of the tensor's storage."""
    gpu = current_gpu()
    with gpu.lock:
        handle = buffer_of(tensor).handle
        gpu.staging.upload(data, gpu.pager.for_writing(handle) if type(handle) is Page else handle, first)


def with_flags_of(like: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    set_conj(tensor, like.is_conj())
    set_neg(tensor, like.is_neg())
    return tensor


def download(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor of the same values. Where the device's is one block, it has the same strides."""
    if span(tensor) > 2 * tensor.numel() and not is_flagged(tensor):
        tensor = tensor.contiguous()  # That is cheaper than to move the gaps.
    data = read_bytes(tensor, int(tensor.storage_offset()) * tensor.itemsize, span(tensor) * tensor.itemsize)
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return with_flags_of(tensor, host.set_(data.untyped_storage(), 0, tensor.shape, tensor.stride()))


def upload(tensor: torch.Tensor) -> torch.Tensor:
    """A device tensor of the same values. Where the CPU's is one block, it has the same strides."""
    tensor = tensor.cpu().resolve_conj().resolve_neg()
    if is_zero_tensor(tensor):  # It has no memory.
        return empty_like(tensor).zero_()
    tensor = tensor if is_block(tensor) else tensor.contiguous()
    uploaded = empty_like(tensor)
    write_bytes(uploaded, 0, tensor)
    return uploaded


def upload_into(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Returns False, with nothing done, if the target's words hold other elements too."""
    first = int(target.storage_offset()) * target.itemsize
    ends_on_word = target.nbytes % _WORD == 0 or first + target.nbytes == target.untyped_storage().nbytes()
    if not is_block(target) or first % _WORD or not ends_on_word or is_flagged(target):
        return False
    is_ready = (source.dtype, source.shape, source.stride()) == (target.dtype, target.shape, target.stride())
    if not is_ready or is_flagged(source):
        host = torch.empty_strided(target.shape, target.stride(), dtype=target.dtype, device="cpu")
        source = host.copy_(source)
    write_bytes(target, first, source)
    return True
