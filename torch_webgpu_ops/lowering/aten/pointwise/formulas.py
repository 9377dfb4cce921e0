"""Elementwise functions, written in the operations that kernels have."""

import math

from ....errors import ZERO_DIVISOR, NoVariantError
from ....ir.node import Node, apply, constant


def absolute(x: Node) -> Node:
    return apply("abs", x) if x.is_float else (x < 0).choose(-x, x)


def sign(x: Node) -> Node:
    return (x > 0).as_kind(x.kind) - (x < 0).as_kind(x.kind)


def sign_bit(x: Node) -> Node:
    return (x.bits_as("i32") if x.is_float else x) < 0


def copy_sign(size: Node, signed: Node) -> Node:
    return ((size.bits_as("u32") & 0x7FFFFFFF) | (signed.bits_as("u32") & 0x80000000)).bits_as("f32")


def is_nan(x: Node) -> Node:
    return apply("is_nan", x) if x.is_float else constant(0, "u32")


def sigmoid(x: Node) -> Node:
    return 1 / (1 + apply("exp", -x))


def gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "none":
        return x * 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))
    if approximate != "tanh":
        raise NoVariantError(f"approximate is {approximate!r}")
    return x * 0.5 * (1 + apply("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def logarithm(x: Node, base: int) -> Node:
    """The result is exact for a power of the base, or for the float nearest to one."""
    rough = apply("log", x) / math.log(base)
    whole = apply("round", rough)
    miss = absolute(apply("power", base, whole) - x)
    is_power = miss <= x * (0.0 if base == 2 or x.kind == "f64" else 3e-7)
    return (is_power & whole.cast("bool")).choose(whole, rough)


def power(x: Node, exponent: float) -> Node:
    """A small whole exponent becomes products."""
    if exponent in (0.5, -0.5):
        return apply("sqrt" if exponent > 0 else "rsqrt", x)
    if x.kind == "f32" and 2**24 < abs(exponent) < 2**53 and exponent % 2 == 1:  # As a float32 it is even.
        return copy_sign(apply("power", absolute(x), exponent), x)
    if exponent not in range(1, {"f32": 5, "f64": 4}.get(x.kind, 64)):
        return constant(1, x.kind) if exponent == 0 else apply("power", x, exponent)
    if exponent == 1:
        return x
    root = power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _divide_integers(a: Node, b: Node, floors: bool) -> tuple[Node, Node]:
    """Returns the quotient and the remainder."""
    a, b = a.as_kind("i64"), b.as_kind("i64")
    quotient = apply("quotient", a, b.checked(b.cast("bool"), ZERO_DIVISOR))
    rest = a - quotient * b
    if not floors:
        return quotient, rest
    is_over = rest.cast("bool") & ((rest ^ b) < 0)
    return is_over.choose(quotient - 1, quotient), is_over.choose(rest + b, rest)


def _float_remainder(a: Node, b: Node) -> Node:
    """WGSL's remainder is not exact, so it is taken of the mantissas, as integers."""
    bits = [absolute(x).bits_as("u32") for x in (a, b)]
    exponents = [word // 2**23 for word in bits]
    mantissas = [(word & (2**23 - 1)) | 2**23 for word in bits]
    shift = exponents[0] - exponents[1].at_most(exponents[0])
    rest = apply("shifted_remainder", mantissas[0], shift, mantissas[1]).as_kind("f32") * 2.0**-23
    # A compiler must not multiply the two factors first, which could underflow.
    size = rest.at_least(0) * (bits[1] & 0x7F800000).bits_as("f32")
    has_none = ~((absolute(a) < math.inf) & (absolute(b) > 0))
    return has_none.choose(math.nan, (bits[0] < bits[1]).choose(a, copy_sign(size, a)))


def _is_over(rest: Node, divisor: Node) -> Node:
    return rest.cast("bool") & ((rest < 0) ^ (divisor < 0))


def rounded(x: Node, decimals: int = 0) -> Node:
    scale = 10.0 ** abs(decimals)
    return apply("round", x / scale) * scale if decimals < 0 else apply("round", x * scale) / scale


def divide(a: Node, b: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None:
        return a / b
    if not a.is_float:
        return _divide_integers(a, b, floors=rounding_mode == "floor")[0]
    rest = _float_remainder(a, b)
    quotient = (a - rest) / b
    whole = apply("round", _is_over(rest, b).choose(quotient - 1, quotient))
    return b.equals(0).choose(a / b, whole.equals(0).choose(copy_sign(whole, a / b), whole))


def remainder(a: Node, b: Node, floors: bool = True) -> Node:
    if not a.is_float:
        return _divide_integers(a, b, floors)[1]
    rest = _float_remainder(a, b)
    return _is_over(rest, b).choose(rest + b, rest) if floors else rest


def shift(x: Node, amount: Node, bits: int, is_left: bool) -> Node:
    """Shifts as the bitshift op does: an amount outside the type's width moves every bit out."""
    x, amount = x.as_kind("i64"), amount.as_kind("i64")
    is_inside = (amount >= 0) & (amount < bits)
    if is_left:
        return is_inside.choose(apply("shift_left", x, amount), 0)
    return apply("shift_right", x, is_inside.choose(amount, 63))
