"""Bessel functions of orders 0 and 1. What is left of each, without its growth and its pole, is smooth."""

import math

import torch
from torch import Tensor

from ....errors import NoVariantError
from ....ir.node import Node, apply
from ...table import aten, lowers
from .elementwise import Formula, Formulas, lower_formulas
from .fitting import Exact, fitted
from .formulas import absolute

_FAR = 4  # From here the series are in 1 / x.
_FAR_K = 1  # The two terms of K cancel sooner.


def _formulas(order: int) -> Formulas:
    exact_i, exact_k = (getattr(torch.special, f"modified_bessel_{kind}{order}") for kind in "ik")
    exact_j, exact_y = (getattr(torch.special, f"bessel_{kind}{order}") for kind in "jy")
    scaled_i = getattr(torch.special, f"i{order}e")
    scaled_k = getattr(torch.special, f"scaled_modified_bessel_k{order}")
    k_sign = 1 if order else -1

    def near(function: Exact, end: float = _FAR) -> Formula:
        """Fits a function up to `end`. It must be even or odd as the order is."""
        of_square = fitted(lambda square: function(square.sqrt()) / square.sqrt() ** order, 0, end * end)
        return lambda x: of_square(x * x) * x if order else of_square(x * x)

    def far(function: Exact, start: float = _FAR) -> Formula:
        """Fits a function from `start` on. It must fall as 1 / sqrt(x) does."""
        of_inverse = fitted(lambda t: function(t**-2) / t, 0, start**-0.5)
        return lambda x: of_inverse(apply("rsqrt", x)) * apply("rsqrt", x)

    near_i, far_i, near_j = near(exact_i), far(scaled_i), near(exact_j)
    near_k = near(lambda x: exact_k(x) - k_sign * x.log() * exact_i(x) - order / x, _FAR_K)
    near_y = near(lambda x: exact_y(x) - 2 / math.pi * (x.log() * exact_j(x) - order / x))
    far_k = far(scaled_k, _FAR_K)
    with_cosine = far(lambda x: exact_j(x) * x.cos() + exact_y(x) * x.sin())
    with_sine = far(lambda x: exact_j(x) * x.sin() - exact_y(x) * x.cos())

    def signed(value: Node, x: Node) -> Node:
        return (x < 0).choose(-value, value) if order else x.equals(0).choose(1, value)

    def i(x: Node, is_scaled: bool) -> Node:
        size = absolute(x)
        small, large = near_i(size), far_i(size)
        if is_scaled:
            return signed((size < _FAR).choose(small * apply("exp", -size), large), x)
        return signed((size < _FAR).choose(small, large * apply("exp", size)), x)

    def k(x: Node, is_scaled: bool) -> Node:
        small = near_k(x) + apply("log", x) * near_i(x) * k_sign + (1 / x if order else 0)
        small = small * apply("exp", x) if is_scaled else small
        large = far_k(x) if is_scaled else far_k(x) * apply("exp", -x)
        return x.equals(0).choose(math.inf, (x < _FAR_K).choose(small, large))

    def j(x: Node) -> Node:
        size = absolute(x)
        wave = with_cosine(size) * apply("cos", size) + with_sine(size) * apply("sin", size)
        value = signed((size < _FAR).choose(near_j(size), wave), x)
        return x.equals(0).choose(x, value) if order else value

    def y(x: Node) -> Node:
        small = near_y(x) + (apply("log", x) * near_j(x) - (1 / x if order else 0)) * (2 / math.pi)
        wave = with_cosine(x) * apply("sin", x) - with_sine(x) * apply("cos", x)
        return x.equals(0).choose(-math.inf, (x < _FAR).choose(small, wave))

    named = {
        "special_i1" if order else "i0": lambda x: i(x, False),
        f"special_i{order}e": lambda x: i(x, True),
        f"special_modified_bessel_i{order}": lambda x: i(x, False),
        f"special_modified_bessel_k{order}": lambda x: k(x, False),
        f"special_scaled_modified_bessel_k{order}": lambda x: k(x, True),
        f"special_bessel_j{order}": j,
        f"special_bessel_y{order}": y,
    }
    return {getattr(aten, name): formula for name, formula in named.items()}


lower_formulas(_formulas(0) | _formulas(1))


@lowers(aten.kaiser_window)
def _kaiser_window(
    out: Tensor, length: int, is_periodic: bool = True, beta: float = 12.0, **_: object
) -> None:
    if not out.is_floating_point():
        raise NoVariantError("a window takes a floating-point dtype")
    if length < 2:
        out.fill_(1)
        return
    last, places = length - (not is_periodic), torch.arange(length, dtype=torch.float32, device=out.device)
    heights = (places * (last - places)).sqrt() * (2 * abs(beta) / last)
    peak = heights.new_full((), abs(beta))
    out.copy_(torch.special.i0e(heights) / torch.special.i0e(peak) * (heights - peak).exp())
