"""x << y or x >> y, with NumPy's broadcasting. A shift outside the type's width moves every bit out."""

import torch

from ..errors import InvalidArgumentError
from ..runtime.custom_ops import Op, Request
from ..runtime.tensors import dtype_name
from .batching import align_ranks
from .checks import broadcast_cuts, choose, require_broadcast, require_one_dtype
from .registry import register

_DIRECTIONS = {"left": "LEFT", "right": "RIGHT"}


def validate(x: torch.Tensor, y: torch.Tensor, direction: str) -> Request:
    require_one_dtype(x=x, y=y)
    if x.is_floating_point() or x.is_complex() or x.dtype == torch.bool:
        raise InvalidArgumentError(f"x is {dtype_name(x.dtype)}; expected an integer dtype")
    attrs = {"direction": choose("direction", direction, _DIRECTIONS)}
    return Request("bitshift", (x, y), attrs, [require_broadcast(x=x, y=y)], broadcast_cuts)


def reference(x: torch.Tensor, y: torch.Tensor, direction: str) -> torch.Tensor:
    """Shifts in int64, because torch cannot shift the wider unsigned types."""
    value, amount = x.long(), y.long()
    in_range = (amount >= 0) & (amount < 8 * x.element_size())
    amount = torch.where(in_range, amount, 63)
    if direction.lower() == "left":
        shifted = torch.where(in_range, value << amount, 0)
    elif x.dtype.is_signed:
        shifted = value >> amount
    else:
        value_bits = ~((-1 << (63 - amount)) << 1)  # The rest are copies of the top bit of a uint64.
        shifted = torch.where(in_range, (value >> amount) & value_bits, 0)
    return shifted.to(x.dtype)


register(
    Op("bitshift", validate, reference, fold=align_ranks), "(Tensor x, Tensor y, str direction) -> Tensor"
)
