"""Small results that are kept for reuse, by layout. They hold at most 32 MiB, which `empty_cache` frees."""

from collections import deque
from collections.abc import Hashable
from typing import Any

from ..cache import Cache

_MAX_LAYOUTS, _MAX_EACH = 64, 8
# A layout that comes and goes, as in a growing cache, would tie buffers up. Loops would then meet other
# buffers each time, and could not keep their bind groups.
_FREQUENT = 100


class Spares:
    def __init__(self) -> None:
        self.by_layout: dict[Hashable, deque[Any]] = {}
        self._counts = Cache[list[int]](4 * _MAX_LAYOUTS)

    def note_miss(self, layout: Hashable) -> deque[Any] | None:
        """Counts the miss, and returns where to keep the new result if its layout is frequent."""
        if layout not in self.by_layout:
            count = self._counts[layout] or self._counts.put(layout, [0])
            count[0] += 1
            if count[0] < _FREQUENT:
                return None
            if len(self.by_layout) == _MAX_LAYOUTS:
                self.clear()
            self.by_layout[layout] = deque(maxlen=_MAX_EACH)
        return self.by_layout[layout]

    def clear(self) -> None:
        self.by_layout.clear()
