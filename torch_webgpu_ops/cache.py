"""A bounded cache that keeps what is in use."""

from collections.abc import Hashable
from typing import Any


class Cache(dict[Hashable, Any]):
    """`cache[key]` is None for a key that it lacks. It is a dict, so that a hit runs no Python.

    Entries are young until `room` is used up, and then old. What is not asked for while old is dropped,
    so a stream of entries that are used once evicts none that is used often.
    """

    __slots__ = ("_room", "_used", "old")

    def __init__(self, room: int) -> None:
        self._room, self._used = room, 0
        self.old: dict[Hashable, Any] = {}

    def __missing__(self, key: Hashable) -> Any:
        value = self.old.get(key)
        return value if value is None else self.put(key, value)

    def put(self, key: Hashable, value: Any) -> Any:
        """A value that has a `weight` takes that much room."""
        if self._used >= self._room:
            young = dict(self)
            self.clear()
            self.old = young
        self._used += getattr(value, "weight", 0) or 1
        self[key] = value
        return value

    def clear(self) -> None:
        super().clear()
        self.old, self._used = {}, 0
