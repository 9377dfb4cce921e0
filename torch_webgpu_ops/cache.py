"""A bounded cache that keeps what is in use."""

from collections.abc import Hashable
from typing import Generic, TypeVar

V = TypeVar("V")


class Cache(dict[Hashable, V | None], Generic[V]):
    """`cache[key]` is None for a key that it lacks. It is a dict, so that a hit runs no Python.

    Entries are young until its capacity is used up, and then old. What is not asked for while old is dropped,
    so a stream of entries that are used once evicts none that is used often.
    """

    __slots__ = ("_capacity", "_used", "old")

    def __init__(self, capacity: int) -> None:
        self._capacity, self._used = capacity, 0
        self.old: dict[Hashable, V | None] = {}

    def __missing__(self, key: Hashable) -> V | None:
        value = self.old.get(key)
        return value if value is None else self.put(key, value)

    def put(self, key: Hashable, value: V) -> V:
        """Stores the value and returns it. One that has a `weight` counts as that many entries."""
        if self._used >= self._capacity:
            young = dict(self)
            self.clear()
            self.old = young
        self._used += getattr(value, "weight", 0) or 1
        self[key] = value
        return value

    def clear(self) -> None:
        super().clear()
        self.old, self._used = {}, 0
