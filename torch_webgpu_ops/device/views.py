"""The view ops that torch leaves to each device. They touch no element.

Models make about as many views as kernels, so the usual ones take the cheapest way that there is.
"""

import functools
from collections.abc import Sequence

import torch

from ..lowering.table import aten
from ..torch_private import OpOverload, cpu_kernel, reinterpreted
from .eager import Kernel


@functools.lru_cache(maxsize=1024)
def _viewed(shape: torch.Size, strides: tuple[int, ...], *size: int) -> tuple[Sequence[int], Sequence[int]]:
    view = torch.empty_strided(shape, strides, device="meta").view(size)
    return tuple(view.shape), view.stride()


KERNELS: dict[OpOverload, Kernel] = {
    aten.view.default: lambda x, size: reinterpreted(x, *_viewed(x.shape, x.stride(), *size)),
    aten._reshape_alias.default: lambda x, size, strides: reinterpreted(x, (*size,), (*strides,)),
    aten.as_strided.default: lambda x, *layout: x.data.as_strided_(*layout),
    aten.transpose.int: lambda x, first, second: x.data.transpose_(first, second),
    aten.t.default: lambda x: x.data.t_(),
}
for _op in (aten.unfold, aten.view_as_real, aten.view_as_complex, aten.is_set_to):
    KERNELS[_op.default] = cpu_kernel(_op.default)
