"""Elementwise ATen ops, with broadcasting and torch's type promotion, as tables of formulas."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ....errors import NoVariantError
from ....ir.job import Job, Store
from ....ir.node import Node, apply, coordinate
from ....torch_private import OpOverload, OpOverloadPacket
from ...custom import launch_op
from ...emit import Operand, assign, operand
from ...sym_nodes import example
from ...table import Tensors, aten, lowers
from ...tape import view_of
from . import formulas
from .copies import as_scalar_of

Formula = Callable[..., Node]
Formulas = dict[OpOverload | OpOverloadPacket, Formula]
_HALVES = (torch.float16, torch.bfloat16)


def _named(op: str) -> Formula:
    return functools.partial(apply, op)


def _rounding(op: str) -> Formula:
    return lambda x: apply(op, x) if x.is_float else x


def _clamp(x: Node, least: Node | None = None, most: Node | None = None) -> Node:
    x = x if least is None else x.at_least(least)
    return x if most is None else x.at_most(most)


# Operands are converted to the result's dtype. The first table's ops take no bools.
_ON_NUMBERS: Formulas = {
    **{getattr(aten, op): _named(op) for op in "exp expm1 log log1p sqrt rsqrt sin cos tanh erf".split()},
    **{getattr(aten, op).default: _rounding(op) for op in ("floor", "ceil", "trunc", "round")},
    aten.floor_divide: lambda a, b: formulas.divide(a, b, "floor"),
    aten.remainder: formulas.remainder,
    aten.fmod: lambda a, b: formulas.remainder(a, b, floors=False),
    aten.round.decimals: formulas.rounded,
    aten.frac: lambda x: x - apply("trunc", x),
    aten.copysign: formulas.copy_sign,
    aten.neg: lambda x: -x,
    aten.abs: formulas.absolute,
    aten.reciprocal: lambda x: 1 / x,
    aten.exp2: lambda x: apply("power", 2, x),
    aten.log2: lambda x: formulas.logarithm(x, 2),
    aten.log10: lambda x: formulas.logarithm(x, 10),
    aten.tan: lambda x: apply("sin", x) / apply("cos", x),
    aten.pow.Tensor_Tensor: _named("power"),
    aten.pow.Scalar: _named("power"),
    aten.sigmoid: formulas.sigmoid,
    aten.silu: lambda x: x * formulas.sigmoid(x),
    aten.gelu: formulas.gelu,
    aten.relu: lambda x: x.at_least(0),
    aten.clamp: _clamp,
    aten.addcmul: lambda x, a, b, value=1: x + a * value * b,
    aten.addcdiv: lambda x, a, b, value=1: x + a * value / b,
}
_ON_ANY: Formulas = {
    aten.mul: lambda a, b: a * b,
    aten.sign: formulas.sign,
    aten.maximum: Node.at_least,
    aten.minimum: Node.at_most,
    aten.fmax: lambda a, b: formulas.is_nan(a).choose(b, formulas.is_nan(b).choose(a, a.at_least(b))),
    aten.fmin: lambda a, b: formulas.is_nan(a).choose(b, formulas.is_nan(b).choose(a, a.at_most(b))),
    aten.clamp_min: Node.at_least,
    aten.clamp_max: Node.at_most,
    aten.bitwise_and: _named("and"),
    aten.bitwise_or: _named("or"),
    aten.bitwise_xor: _named("xor"),
    aten.logical_and: _named("and"),
    aten.logical_or: _named("or"),
    aten.logical_xor: _named("xor"),
    aten.logical_not: lambda x: ~x,
}
# Operands are converted to their common dtype.
_COMPARISONS: Formulas = {
    aten.eq: Node.equals,
    aten.ne: lambda a, b: ~a.equals(b),
    aten.lt: lambda a, b: a < b,
    aten.le: lambda a, b: a <= b,
    aten.gt: lambda a, b: a > b,
    aten.ge: lambda a, b: a >= b,
    aten.isnan: formulas.is_nan,
    aten.signbit: formulas.sign_bit,
}


def _arithmetic_operand(value: Operand, out: Tensor) -> Node:
    """A single value is not rounded to half precision first: 1e5 times a small float16 is finite."""
    is_single = not isinstance(value, Tensor) or value.dim() == 0
    return operand(value, out.shape, torch.float32 if is_single and out.dtype in _HALVES else out.dtype)


def _arithmetic(
    formula: Formula, takes_bools: bool, out: Tensor, *args: Operand | None, **options: object
) -> None:
    if out.dtype == torch.bool and not takes_bools:
        raise NoVariantError("it takes no bools")
    assign(out, formula(*(None if x is None else _arithmetic_operand(x, out) for x in args), **options))


def _comparison(formula: Formula, out: Tensor, *args: Operand) -> None:
    dtype = torch.result_type(example(args[0]), example(args[-1]))
    assign(out, formula(*(operand(value, out.shape, dtype) for value in args)))


def lower_formulas(table: Formulas, takes_bools: bool = False) -> None:
    for op, formula in table.items():
        lowers(op)(functools.partial(_arithmetic, formula, takes_bools))


lower_formulas(_ON_NUMBERS)
lower_formulas(_ON_ANY, takes_bools=True)
for _op, _formula in _COMPARISONS.items():
    lowers(_op)(functools.partial(_comparison, _formula))


def _subtract(out: Tensor, a: Operand, b: Operand, alpha: float = 1) -> None:
    if any(isinstance(value, bool) or getattr(value, "dtype", None) == torch.bool for value in (a, b)):
        raise NoVariantError("it takes no bools")
    _arithmetic(lambda a, b: a - (b if alpha == 1 else b * alpha), False, out, a, b)


@lowers(aten.div)
def _divide(out: Tensor, a: Operand, b: Operand, rounding_mode: str | None = None) -> None:
    left, right = _arithmetic_operand(a, out), _arithmetic_operand(b, out)
    if rounding_mode == "trunc" and out.is_floating_point():
        # Torch rounds the quotient to half precision first, unless the divisor is one value.
        varies = isinstance(b, Tensor) and b.is_meta and any(view_of(b).steps)
        quotient = left / right
        return assign(out, apply("trunc", quotient.cast(view_of(out).dtype) if varies else quotient))
    _arithmetic(formulas.divide, False, out, a, b, rounding_mode=rounding_mode)


lowers(aten.sub)(_subtract)
lowers(aten.rsub)(lambda out, a, b, alpha=1: _subtract(out, b, a, alpha))


def _is_plain(value: Operand, out: Tensor) -> bool:
    if not isinstance(value, Tensor) or not value.is_meta or value.dtype != out.dtype:
        return False
    return value.is_contiguous() and not view_of(value).offset


@lowers(aten.add)
def _add(out: Tensor, a: Operand, b: Operand, alpha: float = 1) -> None:
    left, right = _arithmetic_operand(a, out), _arithmetic_operand(b, out)
    total = left + (right if alpha == 1 else right * alpha)
    are_plain = (
        alpha == 1
        and out.dtype not in (torch.bool, torch.float64)
        and _is_plain(a, out)
        and _is_plain(b, out)
    )
    if are_plain and out.is_contiguous():
        launch_op("add", [out], a, b, job=Job((Store.of(view_of(out), total),)))
    else:
        assign(out, total)


def _shift(direction: str, out: Tensor, x: Operand, amount: Operand) -> None:
    if out.is_floating_point() or out.dtype == torch.bool:
        raise NoVariantError("it takes only integers")
    nodes = operand(x, out.shape, out.dtype), operand(amount, out.shape, out.dtype)
    value = formulas.shift(*nodes, 8 * out.itemsize, direction == "LEFT")
    if not out.is_contiguous():
        return assign(out, value)
    tensors = [v if _is_plain(v, out) else _as_tensor(v, out.dtype) for v in (x, amount)]
    launch_op("bitshift", [out], *tensors, direction, job=Job((Store.of(view_of(out), value),)))


def _as_tensor(value: Operand, dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(getattr(value, "shape", ()), dtype=dtype, device="meta")
    assign(tensor, operand(value, tensor.shape, dtype))
    return tensor


lowers(aten.__lshift__, aten.bitwise_left_shift)(functools.partial(_shift, "LEFT"))
lowers(aten.__rshift__, aten.bitwise_right_shift)(functools.partial(_shift, "RIGHT"))


@lowers(aten.bitwise_not)
def _bitwise_not(out: Tensor, x: Tensor) -> None:
    assign(out, operand(x, out.shape, out.dtype) ^ (1 if out.dtype == torch.bool else -1))


@lowers(aten.pow.Tensor_Scalar)
def _power(out: Tensor, x: Tensor, exponent: float) -> None:
    assign(out, formulas.power(operand(x, out.shape, out.dtype), exponent))


@lowers(aten.where.self)
def _where(out: Tensor, condition: Tensor, *choices: Operand) -> None:
    chosen = (operand(choice, out.shape, out.dtype) for choice in choices)
    assign(out, operand(condition, out.shape, torch.bool).choose(*chosen))


@lowers(aten.masked_fill)
def _masked_fill(out: Tensor, x: Tensor, mask: Tensor, value: Operand) -> None:
    if mask.dtype != torch.bool:
        raise NoVariantError("the mask is not bool")
    _where(out, mask, as_scalar_of(out.dtype, value), x)


def _triangle(is_lower: bool, out: Tensor, x: Tensor, diagonal: int = 0) -> None:
    shape = tuple(out.shape)
    above = coordinate(shape, -1) - coordinate(shape, -2)
    edge = min(max(diagonal, -shape[-2]), shape[-1])
    assign(out, (above <= edge if is_lower else above >= edge).choose(operand(x, shape, out.dtype), 0))


lowers(aten.tril)(functools.partial(_triangle, True))
lowers(aten.triu)(functools.partial(_triangle, False))


@lowers(aten.frexp.Tensor)
def _frexp(out: Tensors, x: Tensor) -> None:
    value = operand(x, x.shape, x.dtype)
    word = value.bits_as("i32")
    # A subnormal's bits, taken as an integer, are its value times 2**149.
    is_subnormal = (word & 0x7F800000).equals(0)
    bits = is_subnormal.choose((word & 0x7FFFFF).as_kind("f32").bits_as("i32"), word)
    exponent = (bits & 0x7F800000) // 2**23
    is_number = (exponent > 0) & (exponent < 255)
    mantissa = (bits & 0x7FFFFF) | (word & -(2**31)) | 0x3F000000
    assign(out[0], is_number.choose(mantissa.bits_as("f32"), value))
    assign(out[1], is_number.choose(exponent - is_subnormal.choose(Node.of(275), 126), 0))


@lowers(aten.ldexp.Tensor)
def _ldexp(out: Tensor, x: Tensor, exponent: Tensor) -> None:
    value, twos = operand(x, out.shape, out.dtype), operand(exponent, out.shape, torch.float32)
    if exponent.is_floating_point() or not x.is_floating_point():
        scale = apply("power", Node.of(2.0), twos)
        return assign(out, value * (scale.cast(view_of(out).dtype) if exponent.dtype == out.dtype else scale))
    # The power of two may overflow where the product does not, so it comes in three parts.
    twos = twos.at_least(-300).at_most(300)
    third = apply("trunc", twos / 3)
    for part in (third, third, twos - 2 * third):
        value = value * apply("power", Node.of(2.0), part)
    assign(out, value)


@lowers(aten.nextafter)
def _next_after(out: Tensor, x: Operand, target: Operand) -> None:
    """It counts in bits, since a GPU may take a subnormal for zero."""
    if out.dtype != torch.float32:
        raise NoVariantError("the kernels take float32")
    values = [operand(value, out.shape, out.dtype) for value in (x, target)]
    words = [value.bits_as("i32") for value in values]
    here, there = ((word < 0).choose(-(word & 0x7FFFFFFF), word) for word in words)
    rank = here + (there > here).choose(Node.of(1), -1)
    sign = rank.equals(0).choose(words[0], rank) & -(2**31)
    bits = here.equals(there).choose(words[1], formulas.absolute(rank) | sign)
    assign(
        out, (formulas.is_nan(values[0]) | formulas.is_nan(values[1])).choose(0x7FC00000, bits).bits_as("f32")
    )
