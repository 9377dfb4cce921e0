"""Refuses the writes to overlapping memory that torch refuses on the CPU."""

from collections.abc import Sequence

import torch

from ..errors import InvalidArgumentError
from ..ir.view import View, views_in
from ..lowering.table import aten
from ..runtime.tensors import torch_dtype
from ..torch_private import OpOverload

_INDEXED_FILLS = (aten.index_fill_, aten.index_put_, aten._index_put_impl_)
_FILLS = (aten.fill_, aten.zero_, aten.masked_fill_, *_INDEXED_FILLS)
_SCATTERS = (aten.scatter_, aten.scatter_add_, aten.scatter_reduce_, aten.put_)
_INDEXED_UPDATES = (aten.index_add_, aten.index_copy_, aten.index_reduce_)
_STRICT_WITH_OUT = (aten.aminmax, aten.cat, aten.gather, aten.index_select, aten.kthvalue, aten.take)
_TAKE_NO_OVERLAP = (*_SCATTERS, *_INDEXED_FILLS, *_INDEXED_UPDATES, *_STRICT_WITH_OUT)
_READ_AS_A_NUMBER = (aten.masked_fill_, aten.index_fill_)  # So their last argument may lie in the target.


def _bytes(view: View) -> tuple[int, int]:
    itemsize = torch_dtype(view.dtype).itemsize
    return view.offset * itemsize, (view.offset + view.numel) * itemsize


def check_overlap(op: OpOverload, target: object, operands: Sequence[object]) -> None:
    """Takes device tensors as views. What it lets pass is safe: a kernel reads its operands as they were."""
    if isinstance(target, list):
        for index, entry in enumerate(target):
            beside = [other[index : index + 1] if isinstance(other, list) else other for other in operands]
            check_overlap(aten.add_.Tensor, entry, beside)
        return
    if not isinstance(target, View):
        raise InvalidArgumentError(f"{op} would write to a tensor on cpu from tensors on webgpu:0")
    if target.numel == 0 or (op is aten.copy_.default and operands[0] == target):
        return
    repeats = any(stride == 0 and size > 1 for size, stride in zip(target.shape, target.strides, strict=True))
    if repeats and op.overloadpacket not in _FILLS:
        raise InvalidArgumentError(
            "unsupported operation: more than one element of the written-to tensor refers to a single "
            "memory location. Please clone() the tensor before performing the operation."
        )
    is_strict = op.overloadpacket in _TAKE_NO_OVERLAP
    if not is_strict and torch.Tag.pointwise not in op.tags and op.overloadpacket is not aten.copy_:
        return
    for other in views_in(operands[:-1] if op.overloadpacket in _READ_AS_A_NUMBER else operands):
        if other.slot != target.slot:
            continue
        if not is_strict and (_bytes(other), other.strides) == (_bytes(target), target.strides):
            continue
        (start, end), (other_start, other_end) = _bytes(target), _bytes(other)
        if start < other_end and other_start < end and other.numel and target.is_block and other.is_block:
            raise InvalidArgumentError(
                "unsupported operation: some elements of the input tensor and the written-to tensor refer to "
                "a single memory location. Please clone() the tensor before performing the operation."
            )
