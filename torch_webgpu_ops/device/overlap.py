"""Refuses the writes to overlapping memory that torch refuses on the CPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from ..errors import InvalidArgumentError
from ..lowering.table import aten
from ..runtime.host import is_block
from .storage import is_on_device

_FILLS = (aten.fill_, aten.zero_, aten.masked_fill_, aten.index_fill_, aten.index_put_, aten._index_put_impl_)


def check_overlap(op: OpOverload, target: torch.Tensor, operands: Sequence[Any]) -> None:
    """Any other overlap is safe: a kernel reads its operands as they were before it."""
    if not is_on_device(target):
        raise InvalidArgumentError(
            f"{op} would write to a tensor on {target.device} from tensors on webgpu:0"
        )
    if target.numel() == 0 or op.overloadpacket in _FILLS:
        return
    if any(size > 1 and stride == 0 for size, stride in zip(target.shape, target.stride(), strict=True)):
        raise InvalidArgumentError(
            "unsupported operation: more than one element of the written-to tensor refers to a single "
            "memory location. Please clone() the tensor before performing the operation."
        )
    if torch.Tag.pointwise not in op.tags and op.overloadpacket is not aten.copy_:
        return
    for other in filter(is_on_device, tree_leaves(operands)):
        start, other_start = target.data_ptr(), other.data_ptr()
        meet = start < other_start + other.nbytes and other_start < start + target.nbytes
        is_same = (start, target.nbytes, target.stride()) == (other_start, other.nbytes, other.stride())
        if meet and not is_same and other.numel() and is_block(target) and is_block(other):
            raise InvalidArgumentError(
                "unsupported operation: some elements of the input tensor and the written-to tensor refer to "
                "a single memory location. Please clone() the tensor before performing the operation."
            )
