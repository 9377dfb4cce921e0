"""A complex number as a pair of expressions. Kernels see only its parts, along one more axis of two."""

import operator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..ir.node import Node, coordinate
from ..symbolic.numbers import traced
from .emit import assign, operand
from .tape import ACTIVE

_PARTS = traced(operator.attrgetter("real")), traced(operator.attrgetter("imag"))


@dataclass(frozen=True)
class Pair:
    """A real operand leaves the sign of a zero imaginary part alone, which branch cuts depend on."""

    real: Node
    imag: Node

    def __add__(self, other: "Pair | Node | float") -> "Pair":
        if isinstance(other, Pair):
            return Pair(self.real + other.real, self.imag + other.imag)
        return Pair(self.real + other, self.imag)

    def __sub__(self, other: "Pair | Node | float") -> "Pair":
        return self + -other

    def __neg__(self) -> "Pair":
        return Pair(-self.real, -self.imag)

    def __mul__(self, other: "Pair | Node | float") -> "Pair":
        if isinstance(other, Pair):
            real = self.real * other.real - self.imag * other.imag
            return Pair(real, self.real * other.imag + self.imag * other.real)
        return Pair(self.real * other, self.imag * other)

    def conjugate(self) -> "Pair":
        return Pair(self.real, -self.imag)

    def times_i(self) -> "Pair":
        return Pair(-self.imag, self.real)

    def over_i(self) -> "Pair":
        return Pair(self.imag, -self.real)

    def is_nonzero(self) -> Node:
        return self.real.cast("bool") | self.imag.cast("bool")

    def unless(self, condition: Node, other: "Pair") -> "Pair":
        return Pair(condition.choose(other.real, self.real), condition.choose(other.imag, self.imag))


def as_reals(tensor: Tensor) -> Tensor:
    """Returns a view with one more axis, of a complex tensor's two parts or of a real one's one."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor.unsqueeze(-1)


def parts_of(number: complex) -> tuple[float, float]:
    return _PARTS[0](number), _PARTS[1](number)


class Pairs:
    """Builds the one job that fills `out`. Each thread computes both parts, and stores one."""

    def __init__(self, out: Tensor) -> None:
        self._out = as_reals(out)
        self.shape = tuple(self._out.shape)

    def real(self, value: Tensor | float, dtype: torch.dtype) -> Node:
        is_here = isinstance(value, Tensor) and value.is_meta
        return operand(value.unsqueeze(-1) if is_here else value, self.shape, dtype)  # type: ignore[union-attr]

    def pair(self, value: Tensor | complex, dtype: torch.dtype) -> Pair:
        """Reads a tensor or a number, real or complex, as the complex `dtype`."""
        if not isinstance(value, Tensor) or not value.is_meta:
            parts: tuple[Tensor | float, ...] = parts_of(ACTIVE.get().number_in(value))  # type: ignore[arg-type]
        else:
            parts = torch.view_as_real(value).unbind(-1) if value.is_complex() else (value, 0.0)
        return Pair(*(self.real(part, dtype.to_real()) for part in parts))

    def assign(self, value: Pair | Node) -> None:
        if isinstance(value, Pair):
            value = (coordinate(self.shape, -1) < 1).choose(value.real, value.imag)
        assign(self._out, value)
