"""What traced Python has read from outside its arguments: globals, classes, and what those hold."""

import threading
import types
from collections.abc import Hashable
from itertools import chain, repeat
from operator import is_

from .kinds import ABSENT
from .structure import Structure


class Reads:
    """The reads of all programs of one function and one model. If one changes, all are traced again."""

    def __init__(self) -> None:
        self._lock, self._known = threading.Lock(), set[Hashable]()
        self._namespaces: list[dict[str, object]] = []
        self._names: list[str] = []
        self._values: list[object] = []
        self._classes: list[types.MappingProxyType[str, object]] = []
        self._members: list[object] = []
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

    def add_structure(self, root: object, structure: Structure) -> None:
        with self._lock:
            if self._is_new(id(root), structure.outline):
                self._structures.append((root, structure))

    def are_unchanged(self) -> bool:
        with self._lock:
            members = list(chain.from_iterable(map(types.MappingProxyType.values, self._classes)))
            return (
                all(map(is_, map(dict.get, self._namespaces, self._names, repeat(ABSENT)), self._values))
                and len(members) == len(self._members)
                and all(map(is_, members, self._members))
                and all(structure.find(root) for root, structure in self._structures)
            )
