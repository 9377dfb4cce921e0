"""What traced Python has read from outside its arguments: globals, classes, and what those hold."""

import threading
import types
from collections.abc import Hashable, Mapping
from itertools import chain, repeat
from operator import is_

from .kinds import ABSENT
from .structure import Structure


def _without_memo(namespace: Mapping[str, object]) -> list[object]:
    """Leaves out what pickle and copy note in a class when they first meet one of its instances."""
    return [member for name, member in namespace.items() if name != "__slotnames__"]


def _are_same(first: list[object], second: list[object]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


class Reads:
    """The reads of all programs of one function and one model. If one changes, all are traced again."""

    def __init__(self) -> None:
        self._lock, self._known = threading.Lock(), set[Hashable]()
        self._namespaces: list[dict[str, object]] = []
        self._names: list[str] = []
        self._values: list[object] = []
        self._classes: list[types.MappingProxyType[str, object]] = []
        self._members: list[object] = []
        self._own_members: list[object] = []  # Those that are no memo of pickle's.
        self._structures: list[tuple[object, Structure]] = []

    def _is_new(self, *key: Hashable) -> bool:
        return key not in self._known and not self._known.add(key)  # type: ignore[func-returns-value]

    def add_name(self, namespace: dict[str, object], name: str) -> None:
        with self._lock:
            if self._is_new(id(namespace), name, id(value := namespace.get(name, ABSENT))):
                self._namespaces.append(namespace)
                self._names.append(name)
                self._values.append(value)

    def add_class(self, kind: type) -> None:
        with self._lock:
            if self._is_new(kind, *map(id, vars(kind).values())):
                self._classes.append(vars(kind))
                self._members += vars(kind).values()
                self._own_members += _without_memo(vars(kind))

    def add_structure(self, root: object, structure: Structure) -> None:
        with self._lock:
            if self._is_new(id(root), structure.outline):
                self._structures.append((root, structure))

    def _are_classes_unchanged(self) -> bool:
        members = list(chain.from_iterable(map(types.MappingProxyType.values, self._classes)))
        if not _are_same(members, self._members):
            if not _are_same(list(chain.from_iterable(map(_without_memo, self._classes))), self._own_members):
                return False
            self._members = members
        return True

    def are_unchanged(self) -> bool:
        with self._lock:
            return (
                all(map(is_, map(dict.get, self._namespaces, self._names, repeat(ABSENT)), self._values))
                and self._are_classes_unchanged()
                and all(structure.find(root) for root, structure in self._structures)
            )
