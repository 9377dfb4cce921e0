"""Random ops that are a plain draw and then some arithmetic."""

from typing import Any

import torch

from ..errors import InvalidArgumentError
from ..lowering.table import aten


def _normal(mean: Any, std: Any = 1.0, generator: torch.Generator | None = None) -> torch.Tensor:
    tensors = [value for value in (mean, std) if torch.is_tensor(value)]
    if not (bool((std >= 0).all()) if torch.is_tensor(std) else std >= 0):
        raise InvalidArgumentError("normal expects all elements of std >= 0.0")
    draws = tensors[0].new_empty(torch.broadcast_shapes(*(tensor.shape for tensor in tensors)))
    return draws.normal_(generator=generator).mul_(std).add_(mean)  # type: ignore[no-any-return]


def _permutation(count: int, *, out: torch.Tensor, generator: torch.Generator | None = None) -> torch.Tensor:
    """Two sorts give each place 64 random bits, so that ties do not favour the first."""
    keys = out.new_empty((2, count), dtype=torch.int32).random_(-(2**31), 2**31, generator=generator)
    first = keys[0].argsort()
    return out.resize_(count).copy_(first[keys[1].argsort()])


KERNELS: dict[Any, Any] = {
    **dict.fromkeys([aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor], _normal),
    aten.randperm.generator_out: _permutation,
}
