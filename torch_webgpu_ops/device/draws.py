"""Random ops that are a plain draw and then some arithmetic."""

import functools

import torch
from torch import Generator, Tensor

from ..errors import InvalidArgumentError
from ..lowering.aten.pointwise.random import draw_key
from ..lowering.aten.pointwise.rejection import DRAWS, drawn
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


def _by_rejection(distribution: str, first: Tensor, generator: Generator | None = None) -> Tensor:
    return drawn(first, None, draw_key(generator), distribution)


def _binomial(trials: Tensor, chances: Tensor, generator: Generator | None = None) -> Tensor:
    return drawn(trials, chances, draw_key(generator), "binomial")


def _leaky_at_random(
    x: Tensor,
    slopes: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    if not training:
        return torch.nn.functional.leaky_relu(x, (lower + upper) / 2)
    return x * slopes.uniform_(lower, upper, generator=generator).masked_fill_(x > 0, 1)


KERNELS: dict[OpOverload, Kernel] = {
    aten.normal.Tensor_float: _normal,
    aten.normal.float_Tensor: _normal,
    aten.normal.Tensor_Tensor: _normal,
    aten.randperm.generator_out: _permutation,
    aten.rrelu_with_noise.default: _leaky_at_random,
    aten.rrelu_with_noise_.default: lambda x, *args, **options: x.copy_(
        _leaky_at_random(x, *args, **options)
    ),
    **{op: functools.partial(_by_rejection, name) for name, op in DRAWS.items()},
    aten.binomial.default: _binomial,
}
