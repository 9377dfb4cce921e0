"""The error function's kin, and the gamma function's."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ....errors import NoVariantError
from ....ir.node import Node, apply
from ...emit import assign, operand
from ...table import aten, lowers
from .elementwise import lower_formulas
from .fitting import fitted, polynomial
from .formulas import absolute, copy_sign, power
from .trigonometry import sin_pi

_ROOT_HALF = math.sqrt(0.5)
# This is erfcx(x) * (x + 2), as a function of 2 / (x + 2).
_ERFCX = fitted(lambda t: torch.special.erfcx(2 / t - 2) * 2 / t, 0, 1)
_LGAMMA_OVER_ROOTS = fitted(lambda x: x.lgamma() / ((x - 1) * (x - 2)), 1, 3.01)
_BERNOULLI = [1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66]  # The Bernoulli numbers of even index.
_SHIFT = 8  # Terms that are added one by one, before an asymptotic series takes over.


def _erfinv_over_x(w: Tensor) -> Tensor:
    """Returns erfinv(x) / x, as a function of w = -log(1 - x * x)."""
    x = (-(-w).expm1()).sqrt()
    return -torch.special.ndtri((-w).exp() / (2 + 2 * x)) * _ROOT_HALF / x


_ERFINV_NEAR = fitted(_erfinv_over_x, 0, 5)
_ERFINV_FAR = fitted(lambda t: _erfinv_over_x(t**-2) * t, 0.095, 0.45)


def _erfinv(x: Node, rest: Node) -> Node:
    """`rest` is 1 - x * x, which the caller knows more exactly."""
    w = -apply("log", rest)
    root = apply("sqrt", w)
    return x * (w < 5).choose(_ERFINV_NEAR(w), rest.equals(0).choose(math.inf, _ERFINV_FAR(1 / root) * root))


def _erfcx_of_size(x: Node) -> Node:
    t = 2 / (absolute(x) + 2)
    return _ERFCX(t) * t * 0.5


def _erfc(x: Node) -> Node:
    tail = _erfcx_of_size(x) * apply("exp", -(x * x))
    return x.equals(0).choose(1, (x < 0).choose(2 - tail, tail))


def _erfcx(x: Node) -> Node:
    of_size = _erfcx_of_size(x)
    return x.equals(0).choose(1, (x < 0).choose(2 * apply("exp", x * x) - of_size, of_size))


def _log_ndtr(x: Node) -> Node:
    t = x * _ROOT_HALF
    half = _erfcx_of_size(t) * 0.5
    return (x < 0).choose(apply("log", half) - t * t, apply("log1p", -(half * apply("exp", -(t * t)))))


def _is_pole(x: Node) -> Node:
    return (x <= 0) & x.equals(apply("floor", x))


def _lgamma(x: Node) -> Node:
    size = absolute(x)
    near = (size < 1).choose(size + 1, size)
    small = _LGAMMA_OVER_ROOTS(near) * (size < 1).choose(size * (size - 1), (size - 1) * (size - 2))
    terms = [number / (2 * k * (2 * k - 1)) for k, number in enumerate(_BERNOULLI, 1)]
    log = apply("log", size)
    series = polynomial(1 / (x * x), terms[::-1]) / size
    stirling = (size - 0.5) * (log - 1) + (math.log(math.tau) - 1) / 2 + series
    of_size = (size < 3).choose(small - (size < 1).choose(log, 0), stirling)
    mirrored = math.log(math.pi) - log - apply("log", absolute(sin_pi(x))) - of_size
    value = (x.equals(1) | x.equals(2)).choose(0, (x < 0).choose(mirrored, of_size))
    return _is_pole(x).choose(math.inf, value)


def _digamma(x: Node) -> Node:
    size = (x < 0).choose(1 - x, x)
    far = size + _SHIFT
    terms = [number / (2 * k) for k, number in enumerate(_BERNOULLI, 1)]
    value = apply("log", far) - 0.5 / far - polynomial(1 / (far * far), [*terms[::-1], 0])
    for step in reversed(range(_SHIFT)):
        value = value - 1 / (size + step if step else size)
    angle = (x - apply("round", x)) * math.pi
    mirrored = _is_pole(x).choose(math.nan, value - math.pi * apply("cos", angle) / apply("sin", angle))
    return (x < 0).choose(mirrored, value)


def _zeta_of_positive(s: Node, q: Node, raised: Callable[[Node], Node]) -> Node:
    """Sums by Euler and Maclaurin's formula. `raised` gives a number to the power of -s."""
    far = q + _SHIFT
    tail, factor = far / (s - 1) + 0.5, s / far
    for k, number in enumerate(_BERNOULLI, 1):
        tail = tail + factor * (number / math.factorial(2 * k))
        factor = factor * (s + (2 * k - 1)) * (s + 2 * k) / (far * far)
    last = raised(far)
    value = last.equals(0).choose(0, last * tail)
    for step in reversed(range(_SHIFT)):
        value = value + raised(q + step if step else q)
    return value


def _zeta(s: Node, q: Node, raised: Callable[[Node], Node]) -> Node:
    """The terms left of zero are those of a mirrored sum, less its far end."""
    part = (q < 0).choose(q - apply("floor", q), q)
    value, near, far = (_zeta_of_positive(s, start, raised) for start in (part, apply("ceil", q) - q, 1 - q))
    sign = apply("trunc", s * 0.5).equals(s * 0.5).choose(Node.of(1.0), -1)
    mirrored = s.equals(apply("floor", s)).choose(value + sign * (near - far), math.nan)
    value = _is_pole(q).choose(math.inf, (q < 0).choose(mirrored, value))
    return s.equals(1).choose(math.inf, (s < 1).choose(math.nan, value))


@lowers(aten.polygamma)
def _polygamma(out: Tensor, order: int, x: Tensor) -> None:
    if not 0 <= order <= 30:
        raise NoVariantError("the order's factorial does not fit the dtype")
    value = operand(x, out.shape, out.dtype)
    if order == 0:
        return assign(out, _digamma(value))
    total = _zeta(Node.of(order + 1.0), value, lambda base: power(1 / base, order + 1))
    assign(out, total * (math.factorial(order) * (1.0 if order % 2 else -1.0)))


lower_formulas(
    {
        aten.erfc: _erfc,
        aten.special_erfcx: _erfcx,
        aten.special_log_ndtr: _log_ndtr,
        aten.erfinv: lambda x: copy_sign(_erfinv(x, (1 - x) * (1 + x)), x),
        aten.special_ndtri: lambda p: _erfinv(2 * p - 1, 4 * p * (1 - p)) * math.sqrt(2),
        aten.lgamma: _lgamma,
        aten.digamma: _digamma,
        aten.special_zeta: lambda s, q: _zeta(s, q, lambda base: apply("power", base, -s)),
    }
)
