"""A valid call of an op, and how to run it in pieces when a tensor is larger than one binding."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch


class Cut(NamedTuple):
    """An axis along which the work is independent: where it lies in each tensor that has it."""

    inputs: Sequence[int | None]
    outputs: Sequence[int | None]  # The first has it. One without it takes the last piece's value.
    lookback: int = 0  # How many earlier positions each result needs.


@dataclass(frozen=True)
class Request:
    """In the terms of the op's manifest."""

    op: str
    tensors: Sequence[torch.Tensor | None]
    attrs: Mapping[str, Any]
    output_shapes: Sequence[Sequence[int]]
    cuts: Callable[["Request"], Iterable[Cut]] | None = None
    output_dtypes: Sequence[torch.dtype] = ()  # If not that of the first tensor.

    def empty_outputs(self) -> list[torch.Tensor]:
        first = self.tensors[0]
        assert first is not None
        dtypes = self.output_dtypes or [first.dtype] * len(self.output_shapes)
        return [
            first.new_empty(shape, dtype=dtype)
            for shape, dtype in zip(self.output_shapes, dtypes, strict=True)
        ]


Run = Callable[[Request], Sequence[torch.Tensor]]


def run_in_pieces(request: Request, run: Run, limit: int, least_itemsize: int = 1) -> Sequence[torch.Tensor]:
    """Work that cannot be cut goes to `run` whole, for the planner to refuse."""
    choice = _choose_cut(request, limit, least_itemsize)
    if choice is None:
        return run(request)
    cut, size, step = choice
    results = request.empty_outputs()
    for start in range(0, size, step):
        first, end = max(start - cut.lookback, 0), min(start + step, size)
        parts = run_in_pieces(_piece(request, cut, first, end - first), run, limit, least_itemsize)
        for result, part, axis in zip(results, parts, cut.outputs, strict=True):
            if axis is None:
                result.copy_(part)
            else:
                result.narrow(axis, start, end - start).copy_(part.narrow(axis, start - first, end - start))
    return results


def first_piece(request: Request, limit: int, least_itemsize: int) -> Request:
    while choice := _choose_cut(request, limit, least_itemsize):
        request = _piece(request, choice[0], 0, choice[2])
    return request


def _choose_cut(request: Request, limit: int, least_itemsize: int) -> tuple[Cut, int, int] | None:
    """A cut that shrinks the largest tensor, the size of its axis, and the size of a piece."""
    sizes = [0 if t is None else t.numel() * max(t.itemsize, least_itemsize) for t in request.tensors]
    itemsize = max(request.tensors[0].itemsize, least_itemsize)  # type: ignore[union-attr]
    sizes += [math.prod(shape) * itemsize for shape in request.output_shapes]
    largest = max(sizes)
    if largest <= limit or request.cuts is None:
        return None
    for cut in request.cuts(request):
        assert cut.outputs[0] is not None
        size = request.output_shapes[0][cut.outputs[0]]
        step = size * limit // largest
        step = (
            max(step - step % 64 if step > 256 else step, cut.lookback + 1) - cut.lookback
        )  # Keeps rows aligned.
        if [*cut.inputs, *cut.outputs][sizes.index(largest)] is not None and step + cut.lookback < size:
            return cut, size, step
    return None


def _piece(request: Request, cut: Cut, start: int, size: int) -> Request:
    tensors = [
        tensor if tensor is None or axis is None else tensor.narrow(axis, start, size)
        for tensor, axis in zip(request.tensors, cut.inputs, strict=True)
    ]
    shapes = [
        [size if index == axis else own for index, own in enumerate(shape)]
        for shape, axis in zip(request.output_shapes, cut.outputs, strict=True)
    ]
    return replace(request, tensors=tensors, output_shapes=shapes)


def broadcast_cuts(request: Request) -> Iterable[Cut]:
    """For an elementwise op: every axis of the result."""
    rank = len(request.output_shapes[0])
    for axis in range(-rank, 0):
        yield Cut(
            [
                axis if t is not None and t.dim() >= -axis and t.shape[axis] > 1 else None
                for t in request.tensors
            ],
            [rank + axis],
        )
