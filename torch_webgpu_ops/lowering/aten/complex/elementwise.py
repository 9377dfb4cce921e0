"""Elementwise ops on complex numbers. Each is one job, which fuses as any other does."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ....errors import NoVariantError
from ....ir.node import Node
from ....torch_private import OpOverload, OpOverloadPacket
from ...pairs import Pair, Pairs
from ...sym_nodes import example
from ...table import aten, lowers, lowers_complex
from ..pointwise.copies import as_scalar_of
from ..pointwise.formulas import is_nan
from . import formulas as z

Formula = Callable[..., Pair | Node]
_NAMED = "exp expm1 log log1p sqrt sin sinc sinh cosh tanh asin acos acosh atanh reciprocal angle"


def _scaled(value: Pair, factor: Pair | None) -> Pair:
    return value if factor is None else value * factor


def _equals(a: Pair, b: Pair) -> Node:
    return a.real.equals(b.real) & a.imag.equals(b.imag)


_FORMULAS: dict[OpOverload | OpOverloadPacket, Formula] = {
    **{getattr(aten, name): getattr(z, name) for name in _NAMED.split()},
    aten.add: lambda a, b, alpha=None: a + _scaled(b, alpha),
    aten.sub: lambda a, b, alpha=None: a - _scaled(b, alpha),
    aten.rsub: lambda a, b, alpha=None: b - _scaled(a, alpha),
    aten.mul: Pair.__mul__,
    aten.neg: Pair.__neg__,
    aten.addcmul: lambda x, a, b, value=None: x + _scaled(a, value) * b,
    aten.addcdiv: lambda x, a, b, value=None: x + z.divide(_scaled(a, value), b),
    aten._conj_physical: Pair.conjugate,
    aten.conj_physical_: Pair.conjugate,
    aten.abs: z.size,
    aten.sgn: z.sign,
    aten.pow.Tensor_Tensor: z.power,
    aten.pow.Scalar: z.power,
    aten.exp2: lambda x: z.exp(x * math.log(2)),
    aten.log2: lambda x: z.log(x) * (1 / math.log(2)),
    aten.log10: lambda x: z.log(x) * (1 / math.log(10)),
    aten.rsqrt: lambda x: z.reciprocal(z.sqrt(x)),
    aten.sigmoid: lambda x: z.reciprocal(z.exp(-x) + 1),
    aten.silu: lambda x: z.divide(x, z.exp(-x) + 1),
    aten.ldexp.Tensor: lambda x, twos: x * z.exp(twos * math.log(2)),
    aten.cos: lambda x: z.cosh(x.times_i()),
    aten.tan: lambda x: z.tanh(x.times_i()).over_i(),
    aten.asinh: lambda x: z.asin(x.times_i()).over_i(),
    aten.atan: lambda x: z.atanh(x.times_i()).over_i(),
    aten.eq: _equals,
    aten.ne: lambda a, b: ~_equals(a, b),
    aten.isnan: lambda x: is_nan(x.real) | is_nan(x.imag),
    aten.logical_not: lambda x: ~x.is_nonzero(),
    aten.logical_and: lambda a, b: a.is_nonzero() & b.is_nonzero(),
    aten.logical_or: lambda a, b: a.is_nonzero() | b.is_nonzero(),
    aten.logical_xor: lambda a, b: a.is_nonzero() ^ b.is_nonzero(),
}
# The CPU multiplies these out too.
_POWERS: dict[complex, Callable[[Pair], Pair]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: z.sqrt,
    -0.5: lambda x: z.reciprocal(z.sqrt(x)),
    -1: z.reciprocal,
    -2: lambda x: z.reciprocal(x * x),
}


def _evaluate(formula: Formula, out: Tensor, *args: Tensor | float, **factors: float) -> None:
    dtype = out.dtype if out.is_complex() else torch.result_type(example(args[0]), example(args[-1]))
    pairs = Pairs(out)
    read = functools.partial(pairs.pair, dtype=torch.promote_types(dtype, torch.complex64))
    scaling = {name: read(factor) for name, factor in factors.items() if factor != 1}
    pairs.assign(formula(*map(read, args), **scaling))


for _op, _formula in _FORMULAS.items():
    lowers_complex(_op)(functools.partial(_evaluate, _formula))
lowers(aten._conj_physical, aten.conj_physical_)(lambda out, x: out.copy_(x))


@lowers_complex(aten.div)
def _divide(out: Tensor, a: Tensor, b: Tensor, rounding_mode: str | None = None) -> None:
    if rounding_mode is not None:
        raise NoVariantError("a complex quotient cannot be rounded")
    _evaluate(z.divide, out, a, b)


@lowers_complex(aten.pow.Tensor_Scalar)
def _power(out: Tensor, x: Tensor, exponent: float) -> None:
    formula = next((formula for number, formula in _POWERS.items() if exponent == number), None)
    _evaluate(formula, out, x) if formula else _evaluate(z.power, out, x, exponent)


@lowers_complex(aten.where.self)
def _where(out: Tensor, condition: Tensor, chosen: Tensor | float, other: Tensor) -> None:
    pairs = Pairs(out)
    value = pairs.pair(other, out.dtype)
    pairs.assign(value.unless(pairs.real(condition, torch.bool), pairs.pair(chosen, out.dtype)))


@lowers_complex(aten.masked_fill)
def _masked_fill(out: Tensor, x: Tensor, mask: Tensor, value: Tensor | float) -> None:
    if mask.dtype != torch.bool or not out.is_complex():
        raise NoVariantError("the mask is not bool, or only the value is complex")
    _where(out, mask, as_scalar_of(out.dtype, value), x)


def _from_reals(formula: Callable[[Node, Node], Pair], out: Tensor, first: Tensor, second: Tensor) -> None:
    if not first.dtype == second.dtype == out.dtype.to_real():
        raise NoVariantError("the parts are not of one floating-point dtype")
    pairs = Pairs(out)
    pairs.assign(formula(pairs.real(first, first.dtype), pairs.real(second, first.dtype)))


lowers(aten.complex)(functools.partial(_from_reals, Pair))
lowers(aten.polar)(functools.partial(_from_reals, z.polar))
