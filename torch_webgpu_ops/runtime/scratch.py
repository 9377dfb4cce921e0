"""The memory plan: temporaries whose lifetimes do not meet share a buffer.

Those that meet get a buffer each, since one dispatch cannot bind a buffer both read-only and writable.
"""

from ..planner.templates.functions import largest
from ..symbolic.numbers import hint


class Scratch:
    def __init__(self) -> None:
        self.sizes: list[int] = []
        self.free: list[int] = []

    def take(self, size: int) -> int:
        """Takes the free buffer that fits best, and returns its index. It grows if none is large enough."""
        if not self.free:
            self.sizes.append(size)
            return len(self.sizes) - 1
        gaps = {index: hint(self.sizes[index]) - hint(size) for index in self.free}
        index = min(self.free, key=lambda index: (gaps[index] < 0, abs(gaps[index])))
        self.free.remove(index)
        if self.sizes[index] is not size:
            self.sizes[index] = largest(self.sizes[index], size)
        return index
