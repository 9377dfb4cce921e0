"""A tensor as a place in a numbered storage."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..planner.layout import BINDING_ALIGNMENT, DTYPES, Layout
from ..planner.templates.functions import largest, least

NO_SLOT = -1  # Such a view counts positions, is filled by a port, or is a result that is dropped.
FAULT_SLOT = -2  # The storage in which kernels report a bad index.


class View(NamedTuple):
    slot: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    reach: int = 0  # The most that an index from another tensor adds to a position.

    def __hash__(self) -> int:
        """Leaves out its numbers, since hashing a symbolic one would specialize it."""
        return hash((self.slot, self.dtype))

    @property
    def layout(self) -> Layout:
        return Layout(self.dtype, self.shape, self.strides, self.offset)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> tuple[int, int]:
        """The first element that it may touch, and the one after the last."""
        if 0 in self.shape:
            return self.offset, self.offset
        moves = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        back = sum(move for move, stride in zip(moves, self.strides, strict=True) if stride < 0)
        return self.offset + back, self.offset + sum(moves) - back + self.reach + 1

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, with 0 for axes of one element, whose strides mean nothing."""
        axes = zip(self.shape, self.strides, strict=True)
        return tuple(stride if size != 1 else 0 for size, stride in axes)

    @property
    def memory_order(self) -> list[int]:
        """The axes from the outermost in. One without a stride counts as outer: an index may move it far."""
        return sorted(range(len(self.shape)), key=lambda axis: -(abs(self.strides[axis]) or math.inf))

    @property
    def is_block(self) -> bool:
        """Whether it touches each element of its extent once."""
        return not self.reach and self.permute(self.memory_order).layout.is_dense

    def permute(self, order: Sequence[int]) -> "View":
        shape, strides = (tuple(values[axis] for axis in order) for values in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def narrow(self, axis: int, start: int, size: int) -> "View":
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return self._replace(shape=shape, offset=self.offset + start * self.strides[axis])

    def same_elements(self, other: "View") -> bool:
        """Whether every position is the same element in both."""
        mine, theirs = (view._replace(strides=view.steps) for view in (self, other))
        return mine == theirs and not self.reach

    def apart_from(self, other: "View") -> bool:
        """Returns True only if they share no element, as the parts of a concatenation do not."""
        if self.dtype != other.dtype or self.reach or other.reach or min((0, *self.steps, *other.steps)) < 0:
            return False
        for period in filter(None, (2**62, *self.steps, *other.steps)):
            (a, a_end), (b, b_end) = (view._within(period) for view in (self, other))
            if a_end <= period and b_end <= period and (a_end <= b or b_end <= a):
                return True
        return False

    def _within(self, period: int) -> tuple[int, int]:
        strides = tuple(stride % period for stride in self.strides)
        return self._replace(strides=strides, offset=self.offset % period).extent


def views_in(value: object) -> list[View]:
    """Finds the views among nested lists, tuples and the values of dicts."""
    if isinstance(value, View):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [view for item in items for view in views_in(item)]


def window(views: Sequence[View]) -> Layout:
    """The stretch of their one storage that a binding must cover."""
    extents = [view.extent for view in views]
    first = least([start for start, _ in extents])
    first -= first % (BINDING_ALIGNMENT // DTYPES[views[0].dtype].itemsize)
    return Layout(views[0].dtype, (largest([end for _, end in extents]) - first,), (1,), first)
