"""Follows a view of a job's result back to the positions at which the job computes it."""

from dataclasses import dataclass
from typing import NamedTuple

from ..view import View


class Part(NamedTuple):
    """One of the factors into which an axis of the reader splits."""

    size: int
    axis: int  # The axis of the reader.
    scale: int  # How many of the reader's steps one of its own is.
    along: int | None  # The axis of the writer on which it moves, if it moves.
    step: int


@dataclass(frozen=True)
class Composition:
    parts: tuple[Part, ...]
    start: tuple[int, ...]  # The writer's coordinates of the reader's first element.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(part.size for part in self.parts)

    def of_reader(self, view: View) -> View:
        strides = tuple(view.strides[part.axis] * part.scale for part in self.parts)
        return view._replace(shape=self.shape, strides=strides)

    def of_writer(self, view: View) -> View:
        strides = tuple(0 if p.along is None else view.strides[p.along] * p.step for p in self.parts)
        skipped = sum(start * stride for start, stride in zip(self.start, view.strides, strict=True))
        return view._replace(shape=self.shape, strides=strides, offset=view.offset + skipped)


def compose(read: View, written: View) -> Composition | None:
    """Returns None unless strides can say which written element each read one is."""
    if read.dtype != written.dtype or read.reach or not written.is_block or not read.numel * written.numel:
        return None
    digits = [axis for axis in written.memory_order if written.shape[axis] > 1]
    start, rest = [0] * len(written.shape), read.offset - written.offset
    for digit in digits:
        start[digit], rest = divmod(rest, written.strides[digit])
    parts: list[Part] = []
    for axis in range(len(read.shape)):
        split = _split(read, axis, written, digits)
        if split is None:
            return None
        parts += reversed(split)
    for along, first in enumerate(start):
        last = first + sum((part.size - 1) * part.step for part in parts if part.along == along)
        if first < 0 or last >= written.shape[along]:  # It would carry into another axis.
            return None
    return None if rest else Composition(tuple(parts), tuple(start))


def _split(read: View, axis: int, written: View, digits: list[int]) -> list[Part] | None:
    """The parts of one axis, fastest first."""
    size, stride, scale = read.shape[axis], read.steps[axis], 1
    if stride == 0:
        return [Part(size, axis, 1, None, 0)]
    parts = []
    while size > 1:
        along = next((digit for digit in digits if written.strides[digit] <= stride * scale), None)
        if along is None:
            return None
        step, excess = divmod(stride * scale, written.strides[along])
        count = min(size, -(-written.shape[along] // step))
        if excess or count == 1 or size % count:
            return None
        parts.append(Part(count, axis, scale, along, step))
        size, scale = size // count, scale * count
    return parts
