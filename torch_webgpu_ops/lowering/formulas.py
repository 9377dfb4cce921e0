"""Elementwise functions, written in the operations that kernels have."""

import math

from ..errors import ZERO_DIVISOR, NoVariantError
from ..ir.node import Node, apply, constant


def absolute(x: Node) -> Node:
    return apply("abs", x) if x.kind == "f32" else (x < 0).choose(-x, x)


def sign(x: Node) -> Node:
    return (x > 0).as_kind(x.kind) - (x < 0).as_kind(x.kind)


def is_nan(x: Node) -> Node:
    return apply("is_nan", x) if x.kind == "f32" else constant(0, "u32")


def sigmoid(x: Node) -> Node:
    return 1 / (1 + apply("exp", -x))


def gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "none":
        return x * 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))
    if approximate != "tanh":
        raise NoVariantError(f"approximate is {approximate!r}")
    return x * 0.5 * (1 + apply("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def logarithm(x: Node, base: int) -> Node:
    """Exact for a power of the base, or for the float nearest to one."""
    rough = apply("log", x) / math.log(base)
    whole = apply("round", rough)
    miss = absolute(apply("power", base, whole) - x)
    is_power = miss <= x * (0.0 if base == 2 else 3e-7)
    return (is_power & whole.cast("bool")).choose(whole, rough)


def power(x: Node, exponent: float) -> Node:
    """A small whole exponent becomes products."""
    if exponent in (0.5, -0.5):
        return apply("sqrt" if exponent > 0 else "rsqrt", x)
    if exponent not in range(1, 5 if x.kind == "f32" else 64):
        return constant(1, x.kind) if exponent == 0 else apply("power", x, exponent)
    if exponent == 1:
        return x
    root = power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _divide_integers(a: Node, b: Node, floors: bool) -> tuple[Node, Node]:
    """The quotient and the remainder."""
    if a.kind == "f32":
        raise NoVariantError("WGSL has no exact remainder of floats")
    a, b = a.as_kind("i64"), b.as_kind("i64")
    quotient = apply("quotient", a, b.checked(b.cast("bool"), ZERO_DIVISOR))
    rest = a - quotient * b
    if not floors:
        return quotient, rest
    is_over = rest.cast("bool") & ((rest ^ b) < 0)
    return is_over.choose(quotient - 1, quotient), is_over.choose(rest + b, rest)


def divide(a: Node, b: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None:
        return a / b
    return _divide_integers(a, b, floors=rounding_mode == "floor")[0]


def remainder(a: Node, b: Node, floors: bool = True) -> Node:
    return _divide_integers(a, b, floors)[1]


def shift(x: Node, amount: Node, bits: int, is_left: bool) -> Node:
    """As the bitshift op: an amount outside the type's width moves every bit out."""
    x, amount = x.as_kind("i64"), amount.as_kind("i64")
    is_inside = (amount >= 0) & (amount < bits)
    if is_left:
        return is_inside.choose(apply("shift_left", x, amount), 0)
    return apply("shift_right", x, is_inside.choose(amount, 63))
