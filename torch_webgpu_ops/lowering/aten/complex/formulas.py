"""Functions of a complex number. The inverse ones are in Kahan's forms, which get the branch cuts right."""

import math

from ....ir.node import Node, apply, constant
from ...pairs import Pair
from ..pointwise import trigonometry as real
from ..pointwise.formulas import absolute, copy_sign

_SATURATED = 20  # From here, a hyperbolic tangent is 1.


def number_like(z: Pair, value: float) -> Pair:
    return Pair(constant(value, z.real.kind), constant(0, z.real.kind))


def size(z: Pair) -> Node:
    return real.hypot(z.real, z.imag)


def angle(z: Pair) -> Node:
    return real.atan2(z.imag, z.real)


def polar(length: Node, phase: Node) -> Pair:
    return Pair(apply("cos", phase), apply("sin", phase)) * length


def sign(z: Pair) -> Pair:
    length = size(z)
    return number_like(z, 0).unless(z.is_nonzero(), Pair(z.real / length, z.imag / length))


def divide(a: Pair, b: Pair) -> Pair:
    """Smith's method: the divisor's parts are never squared, so they do not overflow."""
    is_steep = absolute(b.imag) > absolute(b.real)
    a, b = (z.unless(is_steep, z.over_i()) for z in (a, b))
    ratio = b.imag.equals(0).choose(0, b.imag / b.real)
    divisor = b.real.equals(0).choose(0, b.real + b.imag * ratio)
    return Pair((a.real + a.imag * ratio) / divisor, (a.imag - a.real * ratio) / divisor)


def reciprocal(z: Pair) -> Pair:
    return divide(number_like(z, 1), z)


def _grown(size: Node, factor: Node) -> Node:
    """Returns the product, which is zero for a factor of zero even if the size has overflowed."""
    return factor.equals(0).choose(factor, size * factor)


def exp(z: Pair) -> Pair:
    length = apply("exp", z.real)
    return Pair(length * apply("cos", z.imag), _grown(length, apply("sin", z.imag)))


def expm1(z: Pair) -> Pair:
    sine = apply("sin", z.imag * 0.5)
    return Pair(apply("expm1", z.real) * apply("cos", z.imag) - sine * sine * 2, exp(z).imag)


def log(z: Pair) -> Pair:
    return Pair(apply("log", size(z)), angle(z))


def log1p(z: Pair) -> Pair:
    plain, near_zero = log(z + 1), apply("log1p", z.real * (z.real + 2) + z.imag * z.imag) * 0.5
    return Pair((size(z) < 0.5).choose(near_zero, plain.real), plain.imag)


def sqrt(z: Pair) -> Pair:
    larger = apply("sqrt", absolute(z.real) * 0.5 + size(z) * 0.5)
    smaller = z.imag.equals(0).choose(0, absolute(z.imag) / (larger * 2))
    smaller, is_left = absolute(z.imag).equals(math.inf).choose(math.inf, smaller), z.real < 0
    return Pair(is_left.choose(smaller, larger), copy_sign(is_left.choose(larger, smaller), z.imag))


def power(base: Pair, exponent: Pair) -> Pair:
    value = exp(log(base) * exponent).unless(~base.is_nonzero() & (exponent.real > 0), number_like(base, 0))
    return number_like(base, 1).unless(exponent.is_nonzero(), value)


def sinh(z: Pair) -> Pair:
    return Pair(real.sinh(z.real) * apply("cos", z.imag), _grown(real.cosh(z.real), apply("sin", z.imag)))


def cosh(z: Pair) -> Pair:
    return Pair(real.cosh(z.real) * apply("cos", z.imag), _grown(real.sinh(z.real), apply("sin", z.imag)))


def tanh(z: Pair) -> Pair:
    x = z.real.at_least(-_SATURATED).at_most(_SATURATED)
    grown, cosine = real.sinh(x), apply("cos", z.imag)
    divisor = grown * grown + cosine * cosine
    return Pair(grown * real.cosh(x) / divisor, apply("sin", z.imag) * cosine / divisor)


def sin(z: Pair) -> Pair:
    return sinh(z.times_i()).over_i()


def sinc(z: Pair) -> Pair:
    return number_like(z, 1).unless(z.is_nonzero(), divide(sin(z * math.pi), z * math.pi))


def asin(z: Pair) -> Pair:
    below, above = sqrt(-z + 1), sqrt(z + 1)
    return Pair(real.atan2(z.real, (below * above).real), real.asinh((below.conjugate() * above).imag))


def acos(z: Pair) -> Pair:
    below, above = sqrt(-z + 1), sqrt(z + 1)
    return Pair(real.atan2(below.real, above.real) * 2, real.asinh((above.conjugate() * below).imag))


def acosh(z: Pair) -> Pair:
    below, above = sqrt(z - 1), sqrt(z + 1)
    return Pair(real.asinh((below.conjugate() * above).real), real.atan2(below.imag, above.real) * 2)


def atanh(z: Pair) -> Pair:
    return (log1p(z) - log1p(-z)) * 0.5
