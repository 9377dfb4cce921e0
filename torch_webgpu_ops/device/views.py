"""The view ops that torch leaves to each device. They touch no element.

Models make about as many views as kernels, so the usual ones take the cheapest way that there is.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..lowering.table import aten
from ..torch_private import cpu_kernel, reinterpreted


@functools.lru_cache(maxsize=1024)
def _viewed(shape: torch.Size, strides: tuple[int, ...], *size: int) -> tuple[Sequence[int], Sequence[int]]:
    view = torch.empty_strided(shape, strides, device="meta").view(size)
    return tuple(view.shape), view.stride()


KERNELS: dict[Any, Any] = {
    aten.view.default: lambda tensor, size: reinterpreted(
        tensor, *_viewed(tensor.shape, tensor.stride(), *size)
    ),
    aten._reshape_alias.default: lambda tensor, size, strides: reinterpreted(tensor, (*size,), (*strides,)),
    aten.as_strided.default: lambda tensor, *layout: tensor.data.as_strided_(*layout),
    aten.transpose.int: lambda tensor, first, second: tensor.data.transpose_(first, second),
    aten.t.default: lambda tensor: tensor.data.t_(),
}
for _op in (aten.unfold, aten.view_as_real, aten.view_as_complex, aten.is_set_to):
    KERNELS[_op.default] = cpu_kernel(_op.default)
