"""Random numbers. Each element hashes its position with a key that the CPU's generator gives for the call."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ..errors import NoVariantError
from ..ir.node import Node, apply, position
from ..planner.layout import dense_strides
from ..runtime.tensors import dtype_name
from .emit import assign, operand
from .table import PRIVATE, aten, lowers

_FLOAT32_DIGITS = 24


def _fraction(bits: Node, first: int, digits: int = _FLOAT32_DIGITS) -> Node:
    """Some of the bits, as a number from 0 up to 1."""
    return (apply("shift_right", bits, first) & (2**digits - 1)).as_kind("f32") * 2.0**-digits


def _uniform(out: torch.Tensor, bits: Node, low: float = 0.0, high: float = 1.0) -> Node:
    if not out.is_floating_point() or not 0 <= high - low <= torch.finfo(out.dtype).max:
        raise NoVariantError("the range or the dtype is unusual")
    digits = 1 - round(math.log2(torch.finfo(out.dtype).eps))  # With more, rounding could reach 1.
    value = (low + _fraction(bits, 0, digits) * (high - low)).cast(dtype_name(out.dtype))
    return (value < high).choose(value, low)


def _normal(out: torch.Tensor, bits: Node, mean: float = 0.0, std: float = 1.0) -> Node:
    if not out.is_floating_point() or not std >= 0:
        raise NoVariantError("the deviation or the dtype is unusual")
    radius = apply("sqrt", -2 * apply("log", 1 - _fraction(bits, 0)))  # Box and Muller's transform.
    return mean + radius * apply("cos", _fraction(bits, 32) * math.tau) * std


def _whole(out: torch.Tensor, bits: Node, low: int, high: int | None = None) -> Node:
    limits = (-(2**8), 2**8) if out.is_floating_point() else (0, 1) if out.dtype == torch.bool else None
    least, most = limits or (torch.iinfo(out.dtype).min, torch.iinfo(out.dtype).max)
    if high is None or not least <= low < high <= most + 1 or high - low > 2**32:
        raise NoVariantError("the range or the dtype is unusual")
    positive = bits & (2**63 - 1)
    return positive - apply("quotient", positive, high - low) * (high - low) + low


def draw_key(generator: torch.Generator | None = None) -> Any:
    return torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator).item()


def _draw_on_cpu(name: str, out: torch.Tensor, key: int, *options: Any) -> Any:
    return getattr(out, name)(*options, generator=torch.Generator().manual_seed(key))


def _define(name: str, draw: Callable[..., Node]) -> Any:
    PRIVATE.define(
        f"{name}(Tensor(a!) out, Scalar key, Scalar? first=None, Scalar? second=None) -> Tensor(a!)"
    )
    PRIVATE.impl(name, lambda out, *_: out, "Meta")
    PRIVATE.impl(name, functools.partial(_draw_on_cpu, name), "CPU")
    op = getattr(torch.ops.webgpu_private, name).default

    @lowers(op)
    def lowering(out: torch.Tensor, _: torch.Tensor, key: int, *options: Any) -> None:
        shape = tuple(out.shape)
        counter = position(shape, dense_strides(shape)).as_kind("i64")
        assign(out, draw(out, apply("scramble", counter, operand(key, shape, torch.int64)), *options))

    return op


# For each of ATen's ops, ours that takes a key.
KEYED = {
    aten.uniform_.default: _define("uniform_", _uniform),
    aten.normal_.default: _define("normal_", _normal),
    getattr(aten.random_, "from"): _define("random_", _whole),
}
