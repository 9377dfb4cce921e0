"""Builds jobs in which each result looks at a window of another tensor's last axes."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import torch

from ....ir.job import Job, Store
from ....ir.node import Node, apply, constant, coordinate, load
from ....ir.view import View
from ....symbolic.numbers import as_numbers
from ...emit import emit
from ...rows import over_row
from ...tape import view_of

T = TypeVar("T")
_MAX_UNROLLED = 16  # Taps. A larger window is a row that a team of threads reduces.


class Place(NamedTuple):
    """Along one axis of the tensor that is looked at."""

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
    """For results of this shape, with `counts` taps along each of its last axes."""

    def __init__(self, shape: Sequence[int], counts: Sequence[int]) -> None:
        self._rank, self._counts = len(shape), as_numbers(counts)
        self._leading = self._rank - len(counts)
        self._is_unrolled = math.prod(self._counts) <= _MAX_UNROLLED
        self._shape = as_numbers(shape) + (() if self._is_unrolled else self._counts)
        self.coordinates = [coordinate(self._shape, axis) for axis in range(self._leading, self._rank)]

    def taps(self, along: Callable[[int, Node], T]) -> list[tuple[T, ...]]:
        """For each tap, what `along` makes of each axis and the tap's number on it."""
        numbers = [
            [constant(tap, "i32") for tap in range(count)]
            if self._is_unrolled
            else [coordinate(self._shape, self._rank + axis)]
            for axis, count in enumerate(self._counts)
        ]
        return list(
            itertools.product(*([along(axis, tap) for tap in own] for axis, own in enumerate(numbers)))
        )

    def combine(self, op: str, terms: Sequence[Node]) -> Node:
        """Of one term for each of `taps`."""
        return (
            functools.reduce(functools.partial(apply, op), terms)
            if self._is_unrolled
            else over_row(op, *terms)
        )

    def _following(self, tensor: torch.Tensor, axes: int) -> View:
        view = view_of(tensor)
        return view._replace(
            shape=self._shape, strides=view.strides[:axes] + (0,) * (len(self._shape) - axes)
        )

    def load(self, tensor: torch.Tensor, coordinates: Sequence[Node]) -> Node:
        """The coordinates must lie inside it."""
        sizes, strides = (numbers[self._leading :] for numbers in view_of(tensor)[2:4])
        moved = functools.reduce(Node.__add__, map(Node.__mul__, coordinates, strides))
        reach = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        return load(self._following(tensor, self._leading)._replace(reach=reach), moved.as_kind("u32"))

    def at(self, tensor: torch.Tensor, places: Sequence[Place]) -> Node:
        return self.load(tensor, [place.nearest for place in places])

    def own(self, tensor: torch.Tensor) -> Node:
        """Of a tensor that has the results' shape."""
        return load(self._following(tensor, self._rank))

    def emit(self, *results: tuple[torch.Tensor, Node]) -> None:
        stores = tuple(Store.of(self._following(out, self._rank), value) for out, value in results)
        emit(Job(stores, len(self._shape) - self._rank))
