"""Turns a model and a state into a program's signature, and keeps its numbers current from call to call."""

import itertools
import operator
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

import torch

from ...device.storage import buffer_of, is_on_device
from ...runtime.signature import Signature, describe, describe_tensor, separate
from ...runtime.tensors import is_flagged
from .state import Cell, Container, State, Tensors
from .structure import Structure

_TENSORS = (torch.Tensor, torch.nn.Parameter)


class ModelParts:
    """The parts of a model that a function only reads, as they are now."""

    def __init__(self, structure: Structure, found: list[object]) -> None:
        self.structure, self.found, self.tensors = structure, found, Tensors()
        for tensor in structure.tensor_places.pick(found):
            self.tensors.slot_of(tensor)
        self.tensors.on_cpu += (x for x in structure.content_places.pick(found) if type(x) in _TENSORS)

    def containers(self) -> list[Container]:
        return [part for part in self.structure.objects(self.found) if isinstance(part, dict | list)]


def _is_tensor(value: Any) -> bool:
    return type(value) in _TENSORS and is_on_device(value) and not is_flagged(value)


class Snapshot:
    """What may change at every call. Its device tensors and numbers are the arguments."""

    def __init__(self, parts: ModelParts, cells: Iterable[Cell], context: Signature) -> None:
        self.parts, self.state, self.tensors = parts, State(cells), parts.tensors.copy()
        self.numbers: list[int | float] = []
        self._slots_under: set[int] | None = None
        self.arguments: dict[int, int] = {}  # For each such cell, where its numbers start.
        outline, described = list[object](), list[object]()
        for index, value in enumerate(self.state.values):
            tokens: list[object] = []
            if _is_tensor(value):
                tokens += describe_tensor(value, self.tensors.slot_of(value), value.storage_offset())
            elif type(value) in (int, float):
                describe([value], tokens, {})
            outline.append(None if tokens else self.state.token(value, self.tensors))
            if tokens:
                self.arguments[index] = len(self.numbers)
                self.numbers += separate(tuple(tokens))[1]
                described += tokens
        self.signature = (*context, parts.structure.outline, self.state.outline(outline), *described)

    def dynamic(self, growing: Mapping[Hashable, int]) -> dict[int, Hashable]:
        """Names the dynamic numbers: an integer under such a key, and a tensor's size along that axis."""
        names: dict[int, Hashable] = {}
        for index, start in self.arguments.items():
            key, value = self.state.keys[index], self.state.values[index]
            if key in growing and type(value) is int:
                names[start] = key
            elif key in growing and torch.is_tensor(value) and value.dim() > max(growing[key], ~growing[key]):
                axis, strides = growing[key] % value.dim(), value.stride()
                outer = [a for a in range(axis) if strides[a] >= value.shape[axis] * strides[axis]]
                names |= dict.fromkeys([start + axis, *(start + value.dim() + a for a in outer)], key)
        return names

    def slots_under(self, keys: Collection[Hashable]) -> set[int]:
        if self._slots_under is None:
            values = (self.state.values[index] for index in self.arguments if self.state.keys[index] in keys)
            self._slots_under = {self.tensors.slots[id(buffer_of(value).handle)] for value in values}
        return self._slots_under

    def sole_slot(self, value: Any, dtype: torch.dtype, rank: int) -> int | None:
        """Returns the slot of an argument, if it is such a tensor and no other has its buffer."""
        if not torch.is_tensor(value) or (value.dtype, value.ndim) != (dtype, rank):
            return None
        slot = self.tensors.slots[id(buffer_of(value).handle)]
        return slot if self.tensors.uses[slot] == 1 else None

    def refresh(self) -> bool:
        """Brings the numbers and the tensors up to date. Returns False if the structure has changed."""
        before, values = self.state.values, self.state.current()
        if values is None:
            return False
        for index in itertools.compress(itertools.count(), map(operator.is_not, values, before)):
            old, new, start = before[index], values[index], self.arguments.get(index)
            if start is None or type(old) is not type(new) or type(new) is float:
                return False
            if type(new) is int:
                self.numbers[start] = new
                continue
            is_alike = _is_tensor(new) and (new.dtype, new.ndim) == (old.dtype, old.ndim)
            if not (is_alike and self.tensors.exchange(old, new)):
                return False
            self.numbers[start : start + 2 * new.ndim + 1] = *new.shape, *new.stride(), new.storage_offset()
        self.state.values = values
        return True
