"""A bounded cache that keeps what is in use."""

from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Cache(Generic[T]):
    """Entries are young until `room` is used up, and then old. What is not asked for while old is dropped.

    A hit is one lookup, and a stream of entries that are used once evicts none that is used often.
    """

    def __init__(self, room: int) -> None:
        self._room, self._used = room, 0
        self._young: dict[Hashable, T] = {}
        self._old: dict[Hashable, T] = {}

    def get(self, key: Hashable) -> T | None:
        value = self._young.get(key)
        if value is None and (value := self._old.get(key)) is not None:
            self.put(key, value)
        return value

    def put(self, key: Hashable, value: T) -> T:
        """A value that has a `weight` takes that much room."""
        if self._used >= self._room:
            self._old, self._young, self._used = self._young, {}, 0
        self._used += getattr(value, "weight", 0) or 1
        self._young[key] = value
        return value

    def clear(self) -> None:
        self._old, self._young, self._used = {}, {}, 0

    def __len__(self) -> int:
        return len(self._young.keys() | self._old.keys())
