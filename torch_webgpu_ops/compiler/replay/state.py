"""What a function may change from call to call, as a flat list of cells to compare and to write."""

import operator
from collections.abc import Collection, Hashable, Iterable
from typing import Any

import torch

from ...device.storage import buffer_of, is_on_device
from ...errors import NoVariantError
from ...gpu.native import Handle
from ...runtime.signature import describe_tensor
from .kinds import ABSENT, PLAIN, by_class, field_names, is_constant
from .structure import Outline, content

Container = dict[Any, object] | list[object]  # An object's attributes are a dict.
Cell = tuple[Container, Hashable]


class Tensors:
    """The tensors that a state holds. Device tensors that share a buffer share a slot."""

    def __init__(self) -> None:
        self.by_slot: list[torch.Tensor] = []
        self.handles: list[Handle] = []
        self.uses: list[int] = []
        self.slots: dict[int, int] = {}  # The slot for each handle's id.
        self.on_cpu: list[torch.Tensor] = []

    def copy(self) -> "Tensors":
        other = Tensors()
        vars(other).update((name, value.copy()) for name, value in vars(self).items())
        return other

    def slot_of(self, tensor: torch.Tensor) -> int:
        handle = buffer_of(tensor).handle
        if (slot := self.slots.setdefault(id(handle), len(self.handles))) == len(self.handles):
            self.by_slot.append(tensor)
            self.handles.append(handle)
            self.uses.append(0)
        self.uses[slot] += 1
        return slot

    def exchange(self, old: torch.Tensor, new: torch.Tensor) -> bool:
        """Gives `new` the slot of `old`. Returns False, with nothing done, if either shares its buffer."""
        before, after = buffer_of(old).handle, buffer_of(new).handle
        if before is after:
            return True
        if self.uses[slot := self.slots[id(before)]] > 1 or id(after) in self.slots:
            return False
        self.slots[id(after)] = self.slots.pop(id(before))
        self.by_slot[slot], self.handles[slot] = new, after
        return True


@by_class
def _is_branch(kind: type) -> bool:
    """Whether its instances have cells, and nothing else."""
    if issubclass(kind, torch.Tensor):
        return hasattr(kind, "__tensor_flatten__")
    return field_names(kind) == () and (issubclass(kind, dict | list) or bool(kind.__dictoffset__))


def read(owner: Any, key: Hashable) -> object:
    return owner.get(key, ABSENT) if isinstance(owner, dict) else owner[key]


def write(owner: Any, key: Hashable, value: object) -> None:
    if value is ABSENT:
        owner.pop(key, None)
    else:
        owner[key] = value


class State:
    def __init__(self, cells: Iterable[Cell]) -> None:
        self.owners: list[Any] = []  # The container of each cell.
        self.keys: list[Hashable] = []
        self.values: list[Any] = []
        self.branches: list[object] = []  # The objects that have cells of their own.
        self.containers: list[Container] = []
        self._numbers: dict[int, int] = {}  # The index of each branch, by its id.
        self._shape: list[object] = []
        for owner, key in cells:
            self._add(owner, [key], [read(owner, key)])
        for branch in self.branches:  # It grows meanwhile.
            self._open(branch)
        self._sizes = list(map(len, self.containers))

    def _open(self, branch: object) -> None:
        self._shape.append(type(branch))
        if type(branch) is dict:
            return self._add_container(branch)
        if isinstance(branch, torch.Tensor):
            self._shape += branch.dtype, branch.shape
        elif isinstance(branch, dict | list):
            self._add_container(branch)
        if hasattr(branch, "__dict__"):
            self._add_container(branch.__dict__)

    def _add_container(self, container: Container) -> None:
        self.containers.append(container)
        if isinstance(container, dict):
            self._add(container, container.keys(), container.values())
        else:
            self._add(container, range(len(container)), container)
        self._shape.append(len(self.keys))

    def _add(self, owner: Container, keys: Collection[Hashable], values: Collection[object]) -> None:
        self.owners += [owner] * len(keys)
        self.keys += keys
        self.values += values
        for value in values:
            if type(value) not in PLAIN:
                self._note(value)

    def _note(self, value: object) -> None:
        if isinstance(value, tuple):
            for item in value:
                self._note(item)
        elif id(value) not in self._numbers and _is_branch(type(value)):
            self._numbers[id(value)] = len(self.branches)
            self.branches.append(value)

    def number_of(self, value: object) -> int | None:
        """Returns the value's index among the branches, or None if it is no branch."""
        return self._numbers.get(id(value))

    def outline(self, tokens: Iterable[object]) -> Outline:
        return Outline((*self._shape, *self.keys, *tokens))

    def token(self, value: Any, tensors: Tensors) -> object:
        """Returns a token that is equal for values that traced Python could not tell apart."""
        if type(value) in PLAIN:
            return type(value), value
        if id(value) in self._numbers:
            return self._numbers[id(value)]
        if is_on_device(value):
            return describe_tensor(value, tensors.slot_of(value), int(value.storage_offset()))
        if (summary := content(value)) is not None:
            tensors.on_cpu += [value] * torch.is_tensor(value)
            return summary
        if isinstance(value, tuple):
            return type(value), *(self.token(item, tensors) for item in value)
        if isinstance(value, set | frozenset) and all(map(is_constant, value)):
            return frozenset(value)
        if is_constant(value) and isinstance(value, Hashable):
            return value
        raise NoVariantError(f"its state has a {type(value).__name__}, which may change from call to call")

    def current(self) -> list[Any] | None:
        """Returns the values as they are now, or None if cells have come or gone."""
        try:
            values = list(map(operator.getitem, self.owners, self.keys))
        except LookupError:
            return None
        return values if list(map(len, self.containers)) == self._sizes else None
