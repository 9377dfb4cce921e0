"""The calls that `tune` times: the sizes of common models, and an awkward one for each kind of tile."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .probes import HALF, SINGLE, Probe, blocks, floats


class Workload(NamedTuple):
    op: str  # The manifest that it times.
    operations: float
    make: Callable[[], Probe]


_LINEARS = [  # Rows, width, outputs.
    (1, 576, 1536), (1, 4096, 4096), (16, 2048, 2048), (30, 1001, 1003), (128, 384, 384), (257, 255, 259),
    (512, 768, 768), (1024, 1536, 576), (1500, 1001, 1503), (512, 4096, 4096), (4096, 2048, 4096),
]  # fmt: skip
_PACKED_LINEARS = [(1, 2048, 2048), (1, 8192, 2048), (1, 2048, 8191), (512, 2048, 2048)]


def _product(dtype: torch.dtype, rows: int, width: int, outputs: int, is_linear: bool) -> Probe:
    shape = (outputs, width) if is_linear else (width, outputs)
    return Probe(F.linear if is_linear else torch.mm, floats(dtype, (rows, width), shape))


def _packed_product(format: str, rows: int, width: int, outputs: int) -> Probe:
    args = *floats(HALF, (rows, width)), blocks(format, outputs, width), format
    return Probe(torch.ops.webgpu.quantized_matmul, args)


def _attention(dtype: torch.dtype, queries: int, keys: int, depth: int) -> Probe:
    attend = partial(F.scaled_dot_product_attention, is_causal=queries > 1, enable_gqa=True)
    return Probe(attend, floats(dtype, (1, 16, queries, depth), *[(1, 4, keys, depth)] * 2))


def _convolution(dtype: torch.dtype, channels: int, side: int) -> Probe:
    image, weight = floats(dtype, (8, channels, side, side), (channels, channels, 3, 3))
    return Probe(F.conv2d, (image.contiguous(memory_format=torch.channels_last), weight, None, 1, 1))


def _softmax(rows: int, length: int) -> Probe:
    return Probe(lambda x: x.softmax(-1), floats(SINGLE, (rows, length)))


def workloads() -> Iterator[Workload]:
    """A product of a few rows is bound by memory, so its operations count as those of 32."""
    for dtype in (SINGLE, HALF):
        for rows, width, outputs in _LINEARS:
            for is_linear in (True, False) if rows in (1, 512) else (True,):
                make = partial(_product, dtype, rows, width, outputs, is_linear)
                yield Workload("fused_matmul", 2 * max(rows, 32) * width * outputs, make)
        for queries, keys, depth in ((1, 4096, 64), (197, 197, 64), (1024, 1024, 64), (1024, 1024, 128)):
            make = partial(_attention, dtype, queries, keys, depth)
            yield Workload("attention", 64 * max(queries, 16) * keys * depth, make)
        for channels, side in ((64, 56), (256, 14), (512, 7)):
            make = partial(_convolution, dtype, channels, side)
            yield Workload("convolution", 144 * (channels * side) ** 2, make)
    for side in (512, 2048):
        yield Workload("fused_matmul", 2 * side**3, partial(_product, torch.bfloat16, side, side, side, True))
    for format in ("q4_0", "q4_k", "q8_0"):
        batches = [(rows, 2048, 4096) for rows in (8, 16, 32) if format == "q4_k"]
        for rows, width, outputs in (*_PACKED_LINEARS, *batches):
            make = partial(_packed_product, format, rows, width, outputs)
            yield Workload("quantized_matmul", 2 * max(rows, 32) * width * outputs, make)
    for rows, length in ((1, 128256), (197, 197), (8192, 384), (512, 4096)):
        yield Workload("reduce", 128 * rows * length, partial(_softmax, rows, length))
