"""A weight in GGUF's blocks that passes for a float matrix or a stack of them, so any layer can hold it."""

from collections.abc import Callable
from typing import Any

import gguf
import torch

from ..device.storage import is_on_device
from ..errors import InvalidArgumentError
from ..gpu.context import current_gpu
from ..ir.step import binding_limit
from ..lowering.table import SYNONYMS, aten, is_composite
from ..lowering.wide_products import wide_linear
from ..ops.expand_blocks import expand_blocks
from ..ops.gguf_blocks import FORMATS
from ..ops.grouped_quantized_matmul import grouped_quantized_matmul
from ..torch_private import make_wrapper, schema_of, tree_leaves, tree_map_only

PACKABLE = ("q8_0", "q4_0")  # The formats that `gguf` can also encode.
_PACKED_AT_ONCE = 1 << 22  # Weights. Packing needs several float32 copies of them.


def pack(rows: torch.Tensor, format: str) -> torch.Tensor:
    """On the CPU."""
    if rows.dim() > 2:
        return torch.stack([pack(matrix, format) for matrix in rows])
    kind, block = gguf.GGMLQuantizationType[format.upper()], FORMATS[format]
    blocks = torch.empty(
        len(rows), rows.shape[1] // block.weights * block.nbytes, dtype=torch.uint8, device="cpu"
    )
    count = max(_PACKED_AT_ONCE // rows.shape[1], 1)
    for part, target in zip(rows.detach().split(count), blocks.split(count), strict=True):
        target.copy_(torch.from_numpy(gguf.quantize(part.cpu().float().contiguous().numpy(), kind)))
    return blocks


class Packed(torch.Tensor):
    """Products and lookups read the blocks as they are. Any other op gets a float copy for its own use."""

    blocks: torch.Tensor
    format: str
    is_transposed: bool  # Whether the rows of `blocks` are its columns.

    def __new__(
        cls, blocks: torch.Tensor, format: str, dtype: torch.dtype, is_transposed: bool = False
    ) -> Any:
        order, (*stack, rows, _), width = (
            -1 if is_transposed else 1,
            blocks.shape,
            FORMATS[format].width(blocks),
        )
        shape = (*stack, *(rows, width)[::order])
        strides = (*(rows * width for _ in stack), *(width, 1)[::order])
        return make_wrapper(cls, shape, strides, dtype=dtype, device=blocks.device)

    def __init__(
        self, blocks: torch.Tensor, format: str, dtype: torch.dtype, is_transposed: bool = False
    ) -> None:
        self.blocks, self.format, self.is_transposed = blocks, format, is_transposed

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Packed({self.format}, size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["blocks"], (self.format, self.dtype, self.is_transposed)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], rest: Any, *layout: Any) -> "Packed":
        return Packed(inner["blocks"], *rest)

    def with_blocks(self, blocks: torch.Tensor, dtype: torch.dtype | None = None) -> "Packed":
        return Packed(blocks, self.format, dtype or self.dtype, self.is_transposed)

    def expanded(self) -> torch.Tensor:
        rows: torch.Tensor = expand_blocks(self.blocks.flatten(0, -2), self.format, self.dtype)
        rows = rows.unflatten(0, self.blocks.shape[:-1])
        return rows.mT if self.is_transposed else rows

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        op, kwargs = SYNONYMS.get(op.name(), op), kwargs or {}
        if op in _OPS and (result := _OPS[op](*args, **kwargs)) is not None:
            return result
        if is_composite(op):
            return op.decompose(*args, **kwargs)
        if schema_of(op).is_mutable and isinstance(tree_leaves(kwargs.get("out", args[0]))[0], Packed):
            raise InvalidArgumentError(f"{op}: a packed weight cannot be changed in place")
        args, kwargs = tree_map_only(Packed, Packed.expanded, (args, kwargs))
        return op(*args, **kwargs)


def _product(a: torch.Tensor, b: Any, bias: Any = None, *, is_linear: bool = False) -> Any:
    has_plain_bias = bias is None or bias.shape == (b.shape[0 if is_linear else -1],)
    if (
        isinstance(a, Packed)
        or not isinstance(b, Packed)
        or a.dtype != b.dtype
        or not has_plain_bias
        or b.dim() > 2
    ):
        return None
    product, transposes = torch.ops.webgpu.quantized_matmul.default, b.is_transposed != is_linear
    limit = binding_limit(current_gpu().profile) if is_on_device(b) and not transposes else b.blocks.numel()
    if b.blocks.numel() <= limit:
        return product(a, b.blocks, b.format, bias, transposes)
    rows = max(limit // b.blocks.shape[1] // 64 * 64, 1)  # The op cannot cut the axis that it sums over.
    pairs = zip(a.split(rows, -1), b.blocks.split(rows), strict=True)
    parts = (product(own, blocks, b.format, None, False).float() for own, blocks in pairs)
    return sum(parts, a.new_zeros(()) if bias is None else bias).to(a.dtype)


def _grouped_product(
    a: torch.Tensor, b: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    is_plain = offs is not None and bias is None and out_dtype in (None, a.dtype)
    if (
        isinstance(a, Packed)
        or not isinstance(b, Packed)
        or (b.dim(), b.dtype) != (3, a.dtype)
        or not is_plain
    ):
        return None
    return grouped_quantized_matmul(a, b.blocks, offs, b.format, b.is_transposed)


def _experts(stack: Any, indices: list[Any]) -> Any:
    is_plain = isinstance(stack, Packed) and stack.dim() == 3 and len(indices) == 1 and indices[0].dim() <= 1
    return stack.with_blocks(stack.blocks[indices[0]]) if is_plain else None


def _lookup(weight: Packed, indices: torch.Tensor, *training_options: Any) -> Any:
    if weight.is_transposed:
        return None
    rows = expand_blocks(aten.embedding(weight.blocks, indices.reshape(-1)), weight.format, weight.dtype)
    return rows.view(*indices.shape, weight.shape[1])


def _transposed(weight: Packed, first: int = 0, second: int = 1) -> Any:
    first, second = first % weight.dim(), second % weight.dim()
    if min(first, second) < weight.dim() - 2:
        return None
    return Packed(weight.blocks, weight.format, weight.dtype, weight.is_transposed != (first != second))


def _converted(weight: Packed, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    if dtype is not None and not dtype.is_floating_point:
        return None
    return weight.with_blocks(weight.blocks.to(device or weight.device), dtype)


def _overwritten(target: Any, source: torch.Tensor, non_blocking: bool = False) -> Any:
    if not isinstance(target, Packed):
        return None
    if isinstance(source, Packed) and (source.format, source.stride()) == (target.format, target.stride()):
        blocks = source.blocks
    elif target.format in PACKABLE:
        whole = source.expand(target.shape)
        blocks = pack(whole.mT if target.is_transposed else whole, target.format)
    else:
        raise InvalidArgumentError(f"floats cannot be packed as {target.format}; expected its blocks")
    target.blocks.copy_(blocks)
    return target


_OPS: dict[Any, Callable[..., Any]] = {  # Each gives None for a call that it does not take.
    aten.linear.default: lambda a, weight, bias=None: _product(a, weight, bias, is_linear=True),
    wide_linear: lambda a, weight, bias, _=None: (
        None if weight.is_transposed else wide_linear(a, weight.blocks, bias, weight.format)
    ),
    aten.mm.default: _product,
    aten.matmul.default: _product,
    aten.addmm.default: lambda bias, a, b, beta=1, alpha=1: (
        _product(a, b, bias) if beta == alpha == 1 else None
    ),
    aten.embedding.default: _lookup,
    aten.t.default: _transposed,
    aten.transpose.int: _transposed,
    aten.permute.default: lambda weight, order: _transposed(weight, order[0], 0) if len(order) == 2 else None,
    aten._grouped_mm.default: _grouped_product,
    aten.index.Tensor: _experts,
    aten.select.int: lambda stack, dim, at: (
        stack.with_blocks(stack.blocks[at]) if (stack.dim(), dim) == (3, 0) else None
    ),
    aten.detach.default: lambda weight: weight.with_blocks(weight.blocks),
    aten.alias.default: lambda weight: weight.with_blocks(weight.blocks),
    aten.clone.default: lambda weight, **_: weight.with_blocks(weight.blocks.clone()),
    aten._to_copy.default: _converted,
    aten.copy_.default: _overwritten,
}
