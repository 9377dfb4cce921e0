"""The steps of a program that move CPU tensors to the GPU and back."""

import ctypes
import mmap
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ..gpu.context import Gpu
from ..gpu.native import Handle
from ..ir.step import UPLOAD, Step
from ..ir.view import View
from .tensors import torch_dtype

_HUGE_PAGE = 2 << 20


class Transfer(NamedTuple):
    is_upload: bool
    part: View  # The part of a CPU tensor, counted from that tensor's first element.
    staged: View  # How it lies in a buffer. The slot is a place in the table.

    @classmethod
    def of(cls, step: Step, places: Mapping[int, int]) -> "Transfer":
        part, staged = step.read_views[0], step.written_views[0]
        part, staged = (part, staged) if step.op == UPLOAD else (staged, part)
        return cls(step.op == UPLOAD, part, staged._replace(slot=places[staged.slot]))


def empty_result(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Faulting in fresh 4 KB pages costs more than the bus does, so ask for large ones."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if sys.platform == "linux" and tensor.nbytes >= 2 * _HUGE_PAGE:
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(tensor.nbytes - skip)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
    return tensor


def transfer(
    gpu: Gpu, transfers: Sequence[Transfer], table: Sequence[Handle], host: Sequence[torch.Tensor | None]
) -> None:
    """Runs transfers that all go one way. Downloads share their wait."""
    reads, landings = [], []
    for is_upload, view, staged in transfers:
        part = host[view.slot]
        assert part is not None
        if part.shape != view.shape:
            part = part.as_strided(view.shape, view.strides, int(part.storage_offset()) + view.offset)
        image = part
        if view.dtype != staged.dtype or not (view.strides == staged.strides or part.is_contiguous()):
            dtype = torch_dtype(staged.dtype)
            image = torch.empty_strided(view.shape, staged.strides, dtype=dtype, device="cpu")
        if is_upload:
            gpu.staging.upload(part if image is part else image.copy_(part), table[staged.slot])
        else:
            reads.append((table[staged.slot], 0, image))
            landings += [] if image is part else [(part, image)]
    if reads:
        gpu.staging.download(reads)
    for part, image in landings:
        part.copy_(image)
