"""Builds jobs that reduce a tensor along some of its axes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import NoVariantError
from ..ir.job import Job, Store
from ..ir.node import Node, constant, load, position
from ..ir.view import View
from ..planner.layout import dense_strides
from ..runtime.tensors import dtype_name
from ..symbolic.numbers import as_numbers
from .emit import broadcast, emit
from .tape import ACTIVE, view_of

_RANGES = {
    "f32": (-math.inf, math.inf),
    "f64": (-math.inf, math.inf),
    "i32": (-(2**31), 2**31 - 1),
    "u32": (0, 2**32 - 1),
    "i64": (-(2**63), 2**63 - 1),
}


def least_of(kind: str) -> float:
    return _RANGES[kind][0]


def over_row(op: str, value: Node) -> Node:
    """Reduces the value over its row. `op` is "add", "multiply", "maximum" or "minimum"."""
    least, most = _RANGES[value.kind]
    start = {"add": 0, "multiply": 1, "maximum": least, "minimum": most}[op]
    return Node("reduce", value.kind, (value, constant(start, value.kind)), op)


class Rows:
    """A tensor's shape as rows that run along `dims`. With none given, it is one row."""

    def __init__(self, like: Tensor, dims: int | Sequence[int] | None) -> None:
        self._tensor_shape = as_numbers(like.shape) or (1,)
        rank = len(self._tensor_shape)
        listed = [dims] if isinstance(dims, int) else dims or range(rank)
        self._along = sorted({dim % rank for dim in listed})
        if len(self._along) < len(listed) or any(not -rank <= dim < rank for dim in listed):
            raise NoVariantError(f"dim is {dims}, for {like.dim()} axes")
        self._order = [axis for axis in range(rank) if axis not in self._along] + self._along
        self._outer = rank - len(self._along)
        self._shape = tuple(self._tensor_shape[axis] for axis in self._order)
        self.length = math.prod(self._shape[self._outer :])

    def _view(self, tensor: Tensor) -> View:
        return broadcast(view_of(tensor), self._tensor_shape).permute(self._order)

    def load(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Node:
        return load(self._view(tensor)).cast(dtype_name(dtype or tensor.dtype))

    def too_long_along(self, tensor: Tensor) -> int | None:
        """Returns the axis on which a row spans the most, if the row spans more than a binding."""
        view = view_of(tensor)
        spans = [(view.shape[axis] - 1) * view.strides[axis] for axis in self._along if tensor.dim()]
        if sum(spans) * tensor.itemsize < ACTIVE.get().graph.target.binding_limit:
            return None
        return self._along[spans.index(max(spans))]

    def position(self) -> Node:
        """The position of an element in its row."""
        return position(self._shape, (0,) * self._outer + dense_strides(self._shape[self._outer :]))

    def mean(self, value: Node) -> Node:
        return over_row("add", value) / self.length

    def centred(self, value: Node) -> tuple[Node, Node, Node]:
        """Returns the mean, each element's distance from it, and the sum of their squares.

        A sum of large values is rounded by more than their spread, so the second pass also mends the mean.
        """
        rough = self.mean(value)
        distance = value - rough
        error, squares = self.mean(distance), over_row("add", distance * distance)
        return rough + error, distance - error, (squares - error * error * self.length).at_least(0)

    def each_element(self, out: Tensor, value: Node) -> Store:
        return Store.of(self._view(out), value)

    def each_row(self, out: Tensor, value: Node) -> Store:
        view = view_of(out)
        axes = self._order[: self._outer] if out.dim() == len(self._shape) else range(self._outer)
        strides = (*(view.strides[axis] for axis in axes), *[0] * len(self._along))
        return Store.of(view._replace(shape=self._shape, strides=strides), value)

    def emit(self, *stores: Store) -> None:
        job = Job(stores, len(self._along))
        if self.length > 1:
            return emit(job)
        # Of one element, a reduction is that element; of none, the value that it starts from.
        job = job.rewrite(lambda node: node.args[1 - self.length] if node.op == "reduce" else node)
        shape = (*self._shape[: self._outer], *[1] * len(self._along))
        for item in job.stores:
            if self.length or not any(item.view.strides[self._outer :]):
                emit(Job((item,)).map_views(lambda view: view._replace(shape=shape)))
