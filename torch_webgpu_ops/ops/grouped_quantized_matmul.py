"""A private op: `quantized_matmul` for groups of rows, each with the weight of its expert."""

import torch
from torch import Tensor

from ..errors import InvalidArgumentError
from ..lowering.aten.linalg.experts import launch_groups
from ..lowering.table import PRIVATE, SHAPE_RULES, lowers
from .gguf_blocks import FORMATS
from .quantized_matmul import reference


def _empty_rows(a: Tensor, blocks: Tensor, ends: Tensor, format: str, transpose: bool) -> Tensor:
    inner, columns = (FORMATS[format].width(blocks), blocks.shape[1])[:: 1 if transpose else -1]
    if a.shape[1:] != (inner,) or (ends.shape, ends.dtype) != (blocks.shape[:1], torch.int32):
        raise InvalidArgumentError(
            f"grouped_mm: the rows are {list(a.shape)} and the offsets {ends.dtype} {list(ends.shape)}; "
            f"expected rows of {inner}, and an int32 for each of {blocks.shape[0]} experts"
        )
    return a.new_empty(a.shape[0], columns)


def _on_cpu(a: Tensor, blocks: Tensor, ends: Tensor, format: str, transpose: bool) -> Tensor:
    result, edges = _empty_rows(a, blocks, ends, format, transpose), ends.tolist()
    for rows, weight in zip(map(slice, [0, *edges], edges), blocks, strict=True):
        result[rows] = reference(a[rows], weight, format, None, transpose)
    return result


_NAME = "grouped_quantized_matmul"
PRIVATE.define(f"{_NAME}(Tensor a, Tensor blocks, Tensor ends, str format, bool transpose) -> Tensor")
PRIVATE.impl(_NAME, _on_cpu, "CPU")
torch.library.register_fake(f"webgpu_private::{_NAME}", _empty_rows, lib=PRIVATE)
grouped_quantized_matmul = torch.ops.webgpu_private.grouped_quantized_matmul.default
SHAPE_RULES[grouped_quantized_matmul] = _empty_rows


@lowers(grouped_quantized_matmul)
def _lower(out: Tensor, a: Tensor, blocks: Tensor, ends: Tensor, format: str, transpose: bool) -> None:
    launch_groups(_NAME, out, a, blocks, ends, format=format, transpose=int(transpose))
