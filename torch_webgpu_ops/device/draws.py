"""Random ops that are a plain draw and then some arithmetic."""

import torch
from torch import Generator, Tensor

from ..errors import InvalidArgumentError
from ..lowering.table import aten
from ..torch_private import OpOverload
from .eager import Kernel


def _normal(mean: Tensor | float, std: Tensor | float = 1.0, generator: Generator | None = None) -> Tensor:
    tensors = [value for value in (mean, std) if torch.is_tensor(value)]
    if not (bool((std >= 0).all()) if torch.is_tensor(std) else std >= 0):
        raise InvalidArgumentError("normal expects all elements of std >= 0.0")
    draws = tensors[0].new_empty(torch.broadcast_shapes(*(tensor.shape for tensor in tensors)))
    return draws.normal_(generator=generator).mul_(std).add_(mean)


def _permutation(count: int, *, out: Tensor, generator: Generator | None = None) -> Tensor:
    """Two sorts give each place 64 random bits, so that ties do not favour the first."""
    keys = out.new_empty((2, count), dtype=torch.int32).random_(-(2**31), 2**31, generator=generator)
    first = keys[0].argsort()
    return out.resize_(count).copy_(first[keys[1].argsort()])


KERNELS: dict[OpOverload, Kernel] = {
    aten.normal.Tensor_float: _normal,
    aten.normal.float_Tensor: _normal,
    aten.normal.Tensor_Tensor: _normal,
    aten.randperm.generator_out: _permutation,
}
