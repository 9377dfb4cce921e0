"""Polynomials for smooth functions, fitted to the CPU's float64 when a kernel first needs them."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from numpy.polynomial import Chebyshev, chebyshev
from torch import Tensor

from ....ir.node import Node, constant
from ....torch_private import excluding_key

Exact = Callable[[Tensor], Tensor]
_DEGREE = 24
_NEGLIGIBLE = 2e-8  # A share of the function's least size, or of a hundredth of its greatest.


def fitted(function: Exact, low: float, high: float) -> Callable[[Node], Node]:
    """Returns a formula that is as exact as float32 from `low` to `high`, and means nothing outside."""

    @functools.cache
    def coefficients() -> list[float]:
        domain = low, high
        with excluding_key(torch.DispatchKey.Python, True):  # The recorder is not to see these ops.
            series = Chebyshev.interpolate(lambda x: function(torch.from_numpy(x)).numpy(), _DEGREE, domain)
        sizes = np.abs(series.linspace()[1])
        kept = series.trim(_NEGLIGIBLE * max(sizes.min(), sizes.max() / 100))
        return [float(number) for number in chebyshev.cheb2poly(kept.coef)[::-1]]

    def evaluate(x: Node) -> Node:
        return polynomial((x - (low + high) / 2) * (2 / (high - low)), coefficients())

    return evaluate


def polynomial(x: Node, coefficients: list[float]) -> Node:
    """Evaluates a polynomial whose highest power's coefficient comes first."""
    value = constant(coefficients[0], "f32")
    for coefficient in coefficients[1:]:
        value = value * x + coefficient
    return value
