"""Runs a plan on CPU tensors: upload, dispatch, download."""

import ctypes
import mmap
import sys
from collections.abc import Sequence

import torch

from ..gpu.context import Gpu
from ..gpu.pool import Buffer
from ..planner.layout import DTYPES, Layout, stored_dtype
from ..planner.manifest import Manifest
from ..planner.plan import Plan
from .planning import dtype_name, torch_dtype

_HUGE_PAGE = 2 << 20


def is_block(tensor: torch.Tensor) -> bool:
    """Whether its elements fill one block of memory, as those of `weight.t()` do."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def uploaded_layout(tensor: torch.Tensor, strided: bool) -> Layout:
    """How the tensor will lie in its buffer. A kernel that follows strides is spared the reordering."""
    if strided and not tensor.is_contiguous() and is_block(tensor):
        return Layout(dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride())
    return Layout.dense(dtype_name(tensor.dtype), tensor.shape)


def uploaded_layouts(manifest: Manifest, tensors: Sequence[torch.Tensor | None]) -> tuple[Layout | None, ...]:
    strided = [spec.strided for spec in manifest.inputs] + [False] * len(tensors)
    return tuple(
        [None if t is None else uploaded_layout(t, s) for t, s in zip(tensors, strided, strict=False)]
    )


def empty_result(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Faulting in fresh 4 KB pages costs more than the bus does, so ask for large ones."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if sys.platform == "linux" and tensor.nbytes >= 2 * _HUGE_PAGE:
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(tensor.nbytes - skip)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
    return tensor


def allocate(gpu: Gpu, layout: Layout, packed: bool = True) -> Buffer:
    return gpu.pool.acquire(layout.span * DTYPES[stored_dtype(layout.dtype, packed)].itemsize)


def upload(gpu: Gpu, tensor: torch.Tensor, layout: Layout, packed: bool = True) -> Buffer:
    if not packed:
        tensor = tensor.to(torch_dtype(stored_dtype(layout.dtype, packed)))
    if not tensor.is_contiguous() and tensor.stride() != layout.strides:
        tensor = tensor.contiguous()
    buffer = gpu.pool.acquire(tensor.nbytes)
    gpu.staging.upload(tensor, buffer.handle)
    return buffer


def run_on_host_tensors(gpu: Gpu, plan: Plan, tensors: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
    packed = plan.packed
    results = [empty_result(out.shape, torch_dtype(stored_dtype(out.dtype, packed))) for out in plan.outputs]
    if plan.passes:
        with gpu.lock:
            inputs = [
                layout and upload(gpu, tensors[index], layout, packed)  # type: ignore[arg-type]
                for index, layout in enumerate(plan.inputs)
            ]
            written = [allocate(gpu, layout, packed) for layout in plan.outputs + plan.intermediates]
            gpu.stream.enqueue(
                gpu.kernels.bind(plan, [buffer and buffer.handle for buffer in inputs + written])
            )
            gpu.staging.download(
                [(buffer.handle, 0, out) for buffer, out in zip(written, results, strict=False)]
            )
    if packed:
        return results
    return [result.to(torch_dtype(out.dtype)) for result, out in zip(results, plan.outputs, strict=True)]
