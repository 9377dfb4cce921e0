"""All that Python can reach from some objects, as a flat list of cells to compare and to write."""

import enum
import functools
import itertools
import operator
import weakref
from collections.abc import Collection, Hashable, Iterable
from types import ModuleType
from typing import Any

import torch

from ..device.storage import buffer_of, is_on_device
from ..errors import NoVariantError
from ..runtime.signature import describe_tensor
from ..torch_private import MODULE_CONTENTS, MODULE_FORWARD_HOOKS

Cell = tuple[Any, Hashable]  # A dict or a list, and a key. An object's attributes are a dict.
ABSENT: Any = type("Absent", (), {"__slots__": ()})()  # The value of a key that a dict lacks.
PLAIN = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, type(ABSENT)})
_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {*MODULE_CONTENTS}
_LEAVES = (type, enum.Enum, ModuleType, tuple, set, frozenset)
_MAX_CPU_ELEMENTS = 4096  # Of a CPU tensor that is compared by its content.


class Outline(tuple[Any, ...]):
    """What a program takes for granted. It is long, so it is hashed once."""

    def __init__(self, tokens: Iterable[Any]) -> None:
        try:
            self._hash = tuple.__hash__(self)
        except TypeError as fault:
            raise NoVariantError(f"its state cannot be compared from call to call: {fault}") from None

    def __hash__(self) -> int:
        return self._hash


class Tensors:
    """Those that a state holds. Device tensors that share a buffer share a slot."""

    def __init__(self) -> None:
        self.by_slot: list[torch.Tensor] = []
        self.handles: list[Any] = []
        self.uses: list[int] = []
        self.slots: dict[int, int] = {}  # By the handle's id.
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
        """False, with nothing done, if either shares its buffer with a third."""
        before, after = buffer_of(old).handle, buffer_of(new).handle
        if before is after:
            return True
        if self.uses[slot := self.slots[id(before)]] > 1 or id(after) in self.slots:
            return False
        self.slots[id(after)] = self.slots.pop(id(before))
        self.by_slot[slot], self.handles[slot] = new, after
        return True


@functools.lru_cache(maxsize=1024)
def _is_always_branch(kind: type) -> bool | None:
    """None if it depends on the value."""
    if issubclass(kind, torch.Tensor):
        return hasattr(kind, "__tensor_flatten__")
    return issubclass(kind, dict | list | torch.nn.Module) or None


def _is_branch(value: Any) -> bool:
    if (is_branch := _is_always_branch(type(value))) is not None:  # type: ignore[arg-type]
        return is_branch
    is_function = hasattr(value, "__name__") and callable(value)
    return hasattr(value, "__dict__") and not isinstance(value, _LEAVES) and not is_function


def read(owner: Any, key: Hashable) -> Any:
    return owner.get(key, ABSENT) if isinstance(owner, dict) else owner[key]


def write(owner: Any, key: Hashable, value: Any) -> None:
    if value is ABSENT:
        owner.pop(key, None)
    else:
        owner[key] = value


class State:
    def __init__(self, cells: Iterable[Cell], skipped: Collection[Hashable] = ()) -> None:
        """`skipped` has keys, and pairs of a container's id and a key."""
        self._skipped = frozenset(skipped)
        self._partly_skipped = {own[0] for own in skipped if isinstance(own, tuple)}
        self.owners: list[Any] = []
        self.keys: list[Any] = []
        self.values: list[Any] = []
        self.branches: list[Any] = []  # The objects that have cells of their own.
        self.containers: list[Any] = []
        self.hooks: list[Any] = []  # That run around a module's forward.
        self._numbers: dict[int, int] = {}  # Of the branches, by id.
        self._shape: list[Any] = []
        for owner, key in cells:
            self._add(owner, [key], [read(owner, key)])
        for branch in self.branches:  # It grows meanwhile.
            self._open(branch)
        self._sizes = list(map(len, self.containers))

    def _open(self, branch: Any) -> None:
        """A model has thousands, and each call of `generate` walks them all."""
        self._shape.append(kind := type(branch))
        if kind is dict:
            return self._add_dict(branch)
        if isinstance(branch, torch.Tensor):
            self._shape += branch.dtype, branch.shape
        elif isinstance(branch, dict):
            self._add_dict(branch)
        elif isinstance(branch, list):
            self._add_container(branch, range(len(branch)), branch)
        if isinstance(branch, torch.nn.Module):
            attributes = branch.__dict__
            for name in MODULE_FORWARD_HOOKS:
                self.hooks += attributes[name].values()
            keys = list(itertools.filterfalse(_BOOKKEEPING.__contains__, attributes))
            self._add_container(attributes, keys, list(map(attributes.__getitem__, keys)))
        elif hasattr(branch, "__dict__"):
            self._add_dict(branch.__dict__)

    def _add_dict(self, container: dict[Any, Any]) -> None:
        self._add_container(container, container.keys(), container.values())

    def _add_container(self, container: Any, keys: Collection[Any], values: Collection[Any]) -> None:
        self.containers.append(container)
        if keys:
            if id(container) in self._partly_skipped or not self._skipped.isdisjoint(keys):
                kept = [self._skipped.isdisjoint([key, (id(container), key)]) for key in keys]
                keys, values = (list(itertools.compress(own, kept)) for own in (keys, values))
            self._add(container, keys, values)
        self._shape.append(len(self.keys))

    def _add(self, owner: Any, keys: Collection[Any], values: Collection[Any]) -> None:
        self.owners += [owner] * len(keys)
        self.keys += keys
        self.values += values
        for value in values:
            if type(value) not in PLAIN:
                self._note(value)

    def _note(self, value: Any) -> None:
        if isinstance(value, tuple):
            for item in value:
                self._note(item)
        elif id(value) not in self._numbers and _is_branch(value):
            self._numbers[id(value)] = len(self.branches)
            self.branches.append(value)

    def number_of(self, value: Any) -> int | None:
        """Its place among the branches."""
        return self._numbers.get(id(value))

    def outline(self, tokens: Iterable[Any]) -> Outline:
        return Outline((*self._shape, *self.keys, *tokens))

    def token(self, value: Any, tensors: Tensors) -> Any:
        """Equal for values that traced Python could not tell apart."""
        if type(value) in PLAIN:
            return type(value), value
        if id(value) in self._numbers:
            return self._numbers[id(value)]
        if isinstance(value, torch.Tensor):
            if is_on_device(value):
                return describe_tensor(value, tensors.slot_of(value), int(value.storage_offset()))
            if not value.is_cpu or value.numel() > _MAX_CPU_ELEMENTS:
                return value.dtype, value.shape, value.device
            tensors.on_cpu.append(value)
            return value.dtype, value.shape, repr(value.tolist())
        if isinstance(value, tuple):
            return type(value), *(self.token(item, tensors) for item in value)
        if isinstance(value, set):
            return frozenset(value)
        # A method would keep its model alive for as long as a program is cached.
        return weakref.ref(value) if callable(value) and type(value).__weakrefoffset__ else value

    def current(self) -> list[Any] | None:
        """The values now. None if cells have come or gone."""
        try:
            values = list(map(operator.getitem, self.owners, self.keys))
        except LookupError:
            return None
        return values if list(map(len, self.containers)) == self._sizes else None
