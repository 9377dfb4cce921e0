"""The inverse and the hyperbolic functions."""

import math

import torch

from ....ir.node import Node, apply
from ...table import aten
from .elementwise import lower_formulas
from .fitting import fitted
from .formulas import absolute, copy_sign, is_nan, sign_bit

_ATAN_OVER_X = fitted(lambda square: square.sqrt().atan() / square.sqrt(), 0, 1)
_LARGE = 1e9  # From here, 1 counts for nothing beside the square.


def atan2(y: Node, x: Node) -> Node:
    across, up = absolute(x), absolute(y)
    ratio = across.equals(up).choose((up > 0).as_kind("f32"), across.at_most(up) / across.at_least(up))
    angle = ratio * _ATAN_OVER_X(ratio * ratio)
    angle = (up > across).choose(math.pi / 2 - angle, angle)
    return copy_sign(sign_bit(x).choose(math.pi - angle, angle), y)


def _signs_zero_angles() -> bool:
    """Tells whether this release of torch takes -0.0 for negative."""
    return bool(torch.full((1,), -0.0, device="cpu").angle())


def _other_leg(x: Node) -> Node:
    return apply("sqrt", (1 - x) * (1 + x))


def _halved_exp(x: Node) -> Node:
    """Returns exp(x) / 2, which overflows only where that result does."""
    root = apply("exp", x * 0.5)
    return (root * 0.5).at_least(0) * root


def sinh(x: Node) -> Node:
    size = absolute(x)
    grown = apply("expm1", size)
    return copy_sign((size > 20).choose(_halved_exp(size), (grown + grown / (grown + 1)) * 0.5), x)


def cosh(x: Node) -> Node:
    half = _halved_exp(absolute(x))
    return half + 0.25 / half


def _log_of_twice(x: Node, near_one: Node) -> Node:
    return (x > _LARGE).choose(apply("log", x) + math.log(2), apply("log1p", near_one))


def asinh(x: Node) -> Node:
    size = absolute(x)
    return copy_sign(_log_of_twice(size, size + x * x / (1 + apply("sqrt", 1 + x * x))), x)


def _acosh(x: Node) -> Node:
    excess = x - 1
    return _log_of_twice(x, excess + apply("sqrt", excess) * apply("sqrt", x + 1))


def _atanh(x: Node) -> Node:
    size = absolute(x)
    return copy_sign(apply("log1p", 2 * size / (1 - size)) * 0.5, x)


def hypot(a: Node, b: Node) -> Node:
    a, b = absolute(a), absolute(b)
    longer = a.at_least(b)
    ratio = a.at_most(b) / longer
    length = longer.equals(0).choose(0, longer * apply("sqrt", 1 + ratio * ratio))
    return (a.equals(math.inf) | b.equals(math.inf)).choose(math.inf, length)


def sin_pi(x: Node) -> Node:
    """Returns sin(pi * x), which is exactly zero at whole numbers."""
    whole = apply("round", x)
    value = apply("sin", (x - whole) * math.pi)
    return apply("trunc", whole * 0.5).equals(whole * 0.5).choose(value, -value)


lower_formulas(
    {
        aten.atan2: atan2,
        aten.atan: lambda x: atan2(x, Node.of(1.0)),
        aten.asin: lambda x: atan2(x, _other_leg(x)),
        aten.acos: lambda x: atan2(_other_leg(x), x),
        aten.angle: lambda x: is_nan(x).choose(
            x, (sign_bit(x) if _signs_zero_angles() else x < 0).as_kind("f32") * math.pi
        ),
        aten.sinh: sinh,
        aten.cosh: cosh,
        aten.asinh: asinh,
        aten.acosh: _acosh,
        aten.atanh: _atanh,
        aten.hypot: hypot,
        aten.sinc: lambda x: x.equals(0).choose(1, sin_pi(x) / (x * math.pi)),
        aten.special_spherical_bessel_j0: lambda x: (
            absolute(x).equals(math.inf).choose(0, x.equals(0).choose(1, apply("sin", x) / x))
        ),
    }
)
