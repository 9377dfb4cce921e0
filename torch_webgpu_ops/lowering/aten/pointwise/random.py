"""Random numbers. Each element hashes its position with a key that a generator draws for the call."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ....errors import BAD_CHANCE, BAD_PROBABILITY, NoVariantError
from ....ir.job import Job, Store
from ....ir.node import Node, apply, position
from ....planner.layout import dense_strides
from ....runtime.tensors import dtype_name
from ....symbolic.numbers import as_number, as_numbers, traced
from ....torch_private import OpOverload
from ...emit import Operand, assign, emit, operand
from ...table import PRIVATE, SHAPE_RULES, Tensors, aten, lowers
from ...tape import view_of

_FLOAT32_DIGITS = 24
GENERATOR = torch.Generator()  # The device's default generator.


def _bits(out: Tensor, key: int) -> Node:
    shape = as_numbers(out.shape)
    counter = position(shape, dense_strides(shape)).as_kind("i64")
    return apply("scramble", counter, operand(key, shape, torch.int64))


def _fraction(bits: Node, first: int, digits: int = _FLOAT32_DIGITS) -> Node:
    """Returns some of the bits as a number from 0 up to 1."""
    kind = "f64" if digits > _FLOAT32_DIGITS else "f32"
    return (apply("shift_right", bits, first) & (2**digits - 1)).as_kind(kind) * 2.0**-digits


def _uniform(out: Tensor, bits: Node, low: float = 0.0, high: float = 1.0) -> Node:
    if not out.is_floating_point() or not 0 <= high - low <= torch.finfo(out.dtype).max:
        raise NoVariantError("the range or the dtype is unusual")
    digits = 1 - round(math.log2(torch.finfo(out.dtype).eps))  # With more, rounding could reach 1.
    value = (low + _fraction(bits, 0, digits) * (high - low)).cast(dtype_name(out.dtype))
    return (value < high).choose(value, low)


def _normal(out: Tensor, bits: Node, mean: float = 0.0, std: float = 1.0) -> Node:
    if not out.is_floating_point() or not std >= 0:
        raise NoVariantError("the deviation or the dtype is unusual")
    digits = 32 if out.dtype == torch.float64 else _FLOAT32_DIGITS
    radius = apply("sqrt", -2 * apply("log", 1 - _fraction(bits, 0, digits)))  # Box and Muller's transform.
    return mean + radius * apply("cos", _fraction(bits, 32, digits) * math.tau) * std


def _whole(out: Tensor, bits: Node, low: int, high: int | None = None) -> Node:
    limits = (-(2**8), 2**8) if out.is_floating_point() else (0, 1) if out.dtype == torch.bool else None
    least, most = limits or (torch.iinfo(out.dtype).min, torch.iinfo(out.dtype).max)
    if high is None or not least <= low < high <= most + 1 or high - low > 2**32:
        raise NoVariantError("the range or the dtype is unusual")
    positive = bits & (2**63 - 1)
    return positive - apply("quotient", positive, high - low) * (high - low) + low


def _open_fraction(bits: Node) -> Node:
    """Returns a number strictly between 0 and 1, and as fine near 0 as a float is."""
    return (_fraction(bits, 0) + (_fraction(bits, 32) + 0.5**25) * 0.5**24).at_most(1 - 0.5**24)


def _require(is_usual: bool) -> None:
    if not is_usual:
        raise NoVariantError("the distribution or the dtype is unusual")


def _bernoulli(out: Tensor, bits: Node, chance: Operand = 0.5) -> Node:
    if not torch.is_tensor(chance):
        _require(0 <= chance <= 1)
        return _open_fraction(bits) < operand(chance, out.shape, torch.float32)
    limit = operand(chance, out.shape, torch.float32)
    return _open_fraction(bits) < limit.checked((limit >= 0) & (limit <= 1), BAD_CHANCE)


def _exponential(out: Tensor, bits: Node, rate: float = 1.0) -> Node:
    """The result is never zero, since samplers divide by it."""
    _require(out.is_floating_point() and rate > 0)
    wait = -apply("log1p", -_open_fraction(bits)) / rate
    return wait.at_least(2.0**-24 if out.dtype == torch.float16 else 0)


def _cauchy(out: Tensor, bits: Node, median: float = 0.0, sigma: float = 1.0) -> Node:
    _require(out.is_floating_point() and sigma > 0)
    angle = (_open_fraction(bits) - 0.5) * 3.1415925  # The float under pi.
    return apply("sin", angle) / apply("cos", angle) * sigma + median


def _geometric(out: Tensor, bits: Node, chance: float) -> Node:
    _require(0 < chance < 1 and out.dtype != torch.bool)
    return apply("ceil", apply("log", _open_fraction(bits)) / traced(math.log1p)(-as_number(chance)))


def _log_normal(out: Tensor, bits: Node, mean: float = 1.0, std: float = 2.0) -> Node:
    _require(std > 0)
    return apply("exp", _normal(out, bits, mean, std))


def draw_key(generator: torch.Generator | None = None) -> int:
    key = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator or GENERATOR)
    return key.item()  # type: ignore[return-value]


def _draw_on_cpu(name: str, out: Tensor, key: int, *options: object) -> Tensor:
    return getattr(out, name)(*options, generator=torch.Generator().manual_seed(key))


def _define(method: str, draw: Callable[..., Node], first: str = "Scalar") -> OpOverload:
    name = method if first == "Scalar" else f"{method}each_"
    parameters = f"Tensor(a!) out, Scalar key, {first}? first=None, Scalar? second=None"
    PRIVATE.define(f"{name}({parameters}) -> Tensor(a!)")
    PRIVATE.impl(name, lambda out, *_: out, "Meta")
    PRIVATE.impl(name, functools.partial(_draw_on_cpu, method), "CPU")
    op = getattr(torch.ops.webgpu_private, name).default

    @lowers(op)
    def lowering(out: Tensor, _: Tensor, key: int, *options: Operand | None) -> None:
        assign(out, draw(out, _bits(out, key), *options))

    return op


def _empty_choices(weights: Tensor, key: int, count: int, replacement: bool = False) -> Tensor:
    if weights.dim() not in (1, 2) or not weights.is_floating_point() or count < 1 or not weights.numel():
        raise NoVariantError("the weights or the number of samples are unusual")
    if weights.numel() * count >= 2**31 if replacement else count > weights.shape[-1]:
        raise NoVariantError("there are too many samples")
    return weights.new_empty((*weights.shape[:-1], count), dtype=torch.int64)


PRIVATE.define("multinomial(Tensor weights, Scalar key, SymInt count, bool replacement=False) -> Tensor")
PRIVATE.impl("multinomial", functools.partial(_draw_on_cpu, "multinomial"), "CPU")
_MULTINOMIAL = torch.ops.webgpu_private.multinomial.default
SHAPE_RULES[_MULTINOMIAL] = _empty_choices


@lowers(_MULTINOMIAL)
def _multinomial(out: Tensor, weights: Tensor, key: int, count: int, replacement: bool = False) -> None:
    """Each category waits an exponential time, at the rate of its weight. The first to arrive are chosen."""
    races = count if replacement else 1
    weights = weights.unsqueeze(-2).expand(*weights.shape[:-1], races, -1)
    speeds = weights.new_empty(weights.shape, dtype=torch.float32)
    bits, weight = _bits(speeds, key), operand(weights, speeds.shape, torch.float32)
    # Among many categories the shortest wait is far below the step of a 24-bit fraction.
    share = _open_fraction(bits)
    speed = apply("log", weight) - apply("log", -apply("log1p", -share))
    is_valid = (weight >= 0) & (weight < math.inf)
    assign(speeds, speed.checked(is_valid, BAD_PROBABILITY))
    best, chosen = speeds.max(-1) if races == count else speeds.squeeze(-2).topk(count)
    fastest = operand(best if races == count else best[..., :1], out.shape, torch.float32)
    assign(out, operand(chosen, out.shape, torch.int64).checked(fastest > -math.inf, BAD_PROBABILITY))


def _dropout_on_cpu(x: Tensor, key: int, chance: float, is_training: bool | None) -> Tensors:
    """Stands in for ATen's dropout, which takes no generator."""
    kept = 1.0 if is_training is False else 1 - chance
    is_kept = _draw_on_cpu("bernoulli_", torch.empty_like(x, dtype=torch.bool), key, kept)
    return x * is_kept * (1 / kept if kept else 0), is_kept


PRIVATE.define("dropout(Tensor input, Scalar key, Scalar chance, bool? train) -> (Tensor, Tensor)")
PRIVATE.impl("dropout", _dropout_on_cpu, "CPU")
_DROPOUT = torch.ops.webgpu_private.dropout.default
SHAPE_RULES[_DROPOUT] = lambda x, *_: (torch.empty_like(x), torch.empty_like(x, dtype=torch.bool))


@lowers(_DROPOUT)
def _dropout(out: Tensors, x: Tensor, key: int, chance: float, is_training: bool | None) -> None:
    _require(x.is_floating_point())
    kept = 1.0 if is_training is False else 1 - chance
    is_kept = _bernoulli(x, _bits(x, key), kept)
    factor = operand(1 / kept if kept else 0, (), torch.float32)
    value = operand(x, x.shape, x.dtype) * is_kept.choose(factor, 0)
    emit(Job((Store.of(view_of(out[0]), value), Store.of(view_of(out[1]), is_kept))))


# Each of ATen's random ops has a twin of ours, which takes a key.
KEYED = {
    aten.uniform_.default: _define("uniform_", _uniform),
    aten.normal_.default: _define("normal_", _normal),
    getattr(aten.random_, "from"): _define("random_", _whole),
    aten.bernoulli_.float: _define("bernoulli_", _bernoulli),
    aten.bernoulli_.Tensor: _define("bernoulli_", _bernoulli, "Tensor"),
    aten.exponential_.default: _define("exponential_", _exponential),
    aten.cauchy_.default: _define("cauchy_", _cauchy),
    aten.geometric_.default: _define("geometric_", _geometric),
    aten.log_normal_.default: _define("log_normal_", _log_normal),
    aten.multinomial.default: _MULTINOMIAL,
    aten.native_dropout.default: _DROPOUT,
}
