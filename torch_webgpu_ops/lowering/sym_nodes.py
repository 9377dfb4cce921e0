"""Symbolic numbers inside torch's `SymInt` and `SymFloat`, so that torch's own shape rules are traced too.

Every comparison is answered at once, with a guard, so torch takes the way that it would for plain numbers.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..planner.templates.functions import largest, least
from ..symbolic.numbers import Symbolic, as_number, hint, specialized, traced
from ..torch_private import SymbolicNode


def _method(function: Callable[..., float]) -> Callable[..., "_SymNode"]:
    return lambda *nodes: _SymNode(function(*(node.number for node in nodes)))


def _is(kind: type) -> Callable[["_SymNode"], bool]:
    return lambda node: type(hint(node.number)) is kind


def _answer(value: bool | None) -> Callable[["_SymNode"], bool | None]:
    return lambda node: value


class _SymNode(SymbolicNode):
    shape_env = None

    def __init__(self, number: float) -> None:
        self.number = number

    is_int, is_float, is_bool = _is(int), _is(float), _is(bool)
    is_nested_int = is_symbolic = _answer(False)
    has_hint, nested_int = _answer(True), _answer(None)
    add, sub, mul = _method(operator.add), _method(operator.sub), _method(operator.mul)
    mod, neg = _method(operator.mod), _method(operator.neg)
    truediv = int_truediv = float_truediv = _method(operator.truediv)
    floordiv = int_floordiv = _method(operator.floordiv)
    pow = float_pow = pow_by_natural = _method(operator.pow)
    eq, ne, lt, le, gt, ge = map(_method, (getattr(operator, name) for name in "eq ne lt le gt ge".split()))
    sym_and, sym_or, sym_not = _method(operator.and_), _method(operator.or_), _method(operator.not_)
    sym_min, sym_max = _method(least), _method(largest)
    sym_float, abs = _method(traced(float)), _method(operator.abs)
    ceil, floor, trunc, clone = map(_method, (math.ceil, math.floor, math.trunc, lambda number: number))

    def sym_sum(self, nodes: Iterable["_SymNode"]) -> "_SymNode":
        return _SymNode(sum(node.number for node in nodes))

    def wrap_int(self, number: float) -> "_SymNode":
        return _SymNode(number)

    def guard_int(self, *place: object) -> float:
        return specialized(self.number)

    def guard_bool(self, *place: object) -> bool:
        return bool(self.number)

    wrap_float = wrap_bool = wrap_int
    guard_float = int_ = guard_int
    bool_ = expect_true = guard_or_false = guard_or_true = guard_bool
    guard_size_oblivious = statically_known_true = guard_bool

    def is_constant(self) -> bool:
        return type(self.number) in (int, bool)

    def maybe_as_int(self) -> int | None:
        return self.number if type(self.number) is int else None

    def __str__(self) -> str:
        return format(hint(self.number))

    str = __str__


def for_torch(number: object) -> Any:
    if not isinstance(number, Symbolic):
        return number
    wrapper = torch.SymInt if type(number.value) is int else torch.SymFloat
    return wrapper(_SymNode(number))  # type: ignore[arg-type]


def example(value: Tensor | float) -> Tensor | float:
    """Returns this call's number, for a question that only its type decides. A tensor stays as it is."""
    return hint(as_number(value))


for _kind in (torch.SymInt, torch.SymFloat):
    # Those of torch.compile's own stay as they are.
    as_number.register(_kind, lambda value: value.node.number if isinstance(value.node, _SymNode) else value)
