"""Builds jobs in which each result looks at a window of another tensor's last axes."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor

from ....ir.job import Job, Store
from ....ir.node import Node, apply, constant, coordinate, load
from ....ir.view import View
from ....symbolic.numbers import as_numbers
from ...emit import emit
from ...rows import over_row
from ...tape import view_of

T = TypeVar("T")
_MAX_UNROLLED = 16  # A window of more taps is a row that a team of threads reduces.


class Place(NamedTuple):
    """A tap's place along one axis of the tensor that is looked at."""

    at: Node
    is_inside: Node
    nearest: Node  # The coordinate that is read.

    @classmethod
    def within(cls, at: Node, size: int, is_wanted: Node | None = None) -> "Place":
        nearest = at.at_least(0).at_most(size - 1)
        is_inside = nearest.equals(at)
        return cls(at, is_inside if is_wanted is None else is_inside & is_wanted, nearest)


def all_inside(places: Iterable[Place]) -> Node:
    return functools.reduce(Node.__and__, (place.is_inside for place in places))


def flat_index(coordinates: Sequence[Node], sizes: Sequence[int]) -> Node:
    index = coordinates[0]
    for at, size in zip(coordinates[1:], sizes[1:], strict=True):
        index = index * size + at
    return index


class Windows:
    """The windows of a result of this shape, with `counts` taps along each of its last axes."""

    def __init__(self, shape: Sequence[int], counts: Sequence[int]) -> None:
        self._rank, self._counts = len(shape), as_numbers(counts)
        self._leading = self._rank - len(counts)
        self._is_unrolled = math.prod(self._counts) <= _MAX_UNROLLED
        self._shape = as_numbers(shape) + (() if self._is_unrolled else self._counts)
        self.coordinates = [coordinate(self._shape, axis) for axis in range(self._leading, self._rank)]

    def taps(self, along: Callable[[int, Node], T]) -> list[tuple[T, ...]]:
        """Returns, for each tap, what `along` makes of each axis and the tap's number on it."""
        if self._is_unrolled:
            numbers = [[constant(tap, "i32") for tap in range(count)] for count in self._counts]
        else:
            numbers = [[coordinate(self._shape, axis)] for axis in range(self._rank, len(self._shape))]
        by_axis = ([along(axis, tap) for tap in taps] for axis, taps in enumerate(numbers))
        return list(itertools.product(*by_axis))

    def combine(self, op: str, terms: Sequence[Node]) -> Node:
        """Reduces the terms, of which there is one for each of `taps`."""
        if self._is_unrolled:
            return functools.reduce(functools.partial(apply, op), terms)
        return over_row(op, *terms)

    def _following(self, tensor: Tensor, axes: int) -> View:
        view = view_of(tensor)
        strides = view.strides[:axes] + (0,) * (len(self._shape) - axes)
        return view._replace(shape=self._shape, strides=strides)

    def load(self, tensor: Tensor, coordinates: Sequence[Node]) -> Node:
        """Reads the tensor at these coordinates, which must lie inside it."""
        sizes, strides = (numbers[self._leading :] for numbers in view_of(tensor)[2:4])
        moved = functools.reduce(Node.__add__, map(Node.__mul__, coordinates, strides))
        reach = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        return load(self._following(tensor, self._leading)._replace(reach=reach), moved.as_kind("u32"))

    def at(self, tensor: Tensor, places: Sequence[Place]) -> Node:
        return self.load(tensor, [place.nearest for place in places])

    def at_result(self, tensor: Tensor) -> Node:
        """Reads a tensor of the results' shape, at each result's position."""
        return load(self._following(tensor, self._rank))

    def emit(self, *results: tuple[Tensor, Node]) -> None:
        stores = tuple(Store.of(self._following(out, self._rank), value) for out, value in results)
        emit(Job(stores, len(self._shape) - self._rank))
