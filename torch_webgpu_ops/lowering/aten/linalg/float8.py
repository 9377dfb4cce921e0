"""A linear layer whose weight lies in float8.

For a few rows, fusion makes the cast the product's loader. For many, a temporary copy costs less than that.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...stand_ins import define
from ...table import lowers


def _cast_first(a: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.nn.functional.linear(a, weight.to(a.dtype), bias)


def _gradients(
    needs: Sequence[bool], grad: Tensor, a: Tensor, weight: Tensor, bias: Tensor | None
) -> Sequence[Tensor | None]:
    """The weight is frozen."""
    return (
        float8_linear(grad, weight.T, None),
        None,
        grad.reshape(-1, grad.shape[-1]).sum(0) if needs[2] else None,
    )


float8_linear = define(
    "float8_linear",
    "(Tensor a, Tensor weight, Tensor? bias) -> Tensor",
    lambda a, weight, bias: a.new_empty((*a.shape[:-1], weight.shape[0])),
    _cast_first,
    _gradients,
)
lowers(float8_linear)(lambda out, a, weight, bias=None: out.copy_(_cast_first(a, weight, bias)))
