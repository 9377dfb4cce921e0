"""The graph that is being written down, and the meta tensors that stand for its storages."""

from collections.abc import Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

from ..ir.graph import Graph
from ..ir.view import View
from ..runtime.tensors import torch_dtype, view_in
from ..symbolic.numbers import as_number, hint
from .sym_nodes import for_torch


class Tape:
    def __init__(self, graph: Graph, input_sizes: Sequence[int]) -> None:
        self.graph, self.sizes = graph, list(input_sizes)
        self._inputs = [meta_tensor([size], torch.uint8).untyped_storage() for size in input_sizes]
        self.slots = {storage: slot for slot, storage in enumerate(self._inputs)}
        self._numbers: dict[Tensor, float] = {}

    def nbytes(self, slot: int) -> int:
        return self.sizes[slot] if slot < self.graph.inputs else self.graph.sizes[slot]

    def tensor_at(self, view: View) -> Tensor:
        shape, strides = (list(map(for_torch, numbers)) for numbers in (view.shape, view.strides))
        empty = meta_tensor([0], torch_dtype(view.dtype))
        return empty.set_(self._inputs[view.slot], for_torch(view.offset), shape, strides)

    def cpu_number(self, value: float, dtype: torch.dtype) -> Tensor:
        """Returns a CPU tensor of one value, which may be symbolic. The dtype must hold it exactly."""
        tensor = torch.tensor(hint(value), dtype=dtype, device="cpu")
        self._numbers[tensor] = value
        return tensor

    def number_in(self, value: Tensor | float) -> float:
        """Returns the number in a CPU tensor of one value, or in a number as torch passes it."""
        if not isinstance(value, Tensor):
            return as_number(value)
        return self._numbers[value] if value in self._numbers else value.item()

    def symbolic_numbers_in(self, values: Sequence[object]) -> list[object]:
        return [self._numbers.get(v) if isinstance(v, Tensor) else as_number(v) for v in values]


ACTIVE: ContextVar[Tape] = ContextVar("tape")


def meta_tensor(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(list(map(for_torch, shape)), dtype=dtype, device="meta")


def view_of(tensor: Tensor) -> View:
    tape, storage = ACTIVE.get(), tensor.untyped_storage()
    if storage not in tape.slots:
        tape.slots[storage] = tape.graph.add_storage(as_number(storage.nbytes()))
    return view_in(tensor, tape.slots[storage])
