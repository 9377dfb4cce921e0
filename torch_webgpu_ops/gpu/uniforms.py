"""The content of all uniforms, side by side in one buffer.

A dispatch names its place by a dynamic offset, so a new number needs no new buffer and no new bind group.
Nothing is overwritten: a full buffer is left to the bind groups that hold it, and a new one is begun.
"""

from collections.abc import Sequence

from ..planner.layout import BINDING_ALIGNMENT
from .native import COPY_DST, STORAGE, UNIFORM, Native

_SIZE = 4 << 20


class _Page:
    def __init__(self, native: Native) -> None:
        self.handle = native.create_buffer(_SIZE, UNIFORM | STORAGE | COPY_DST)
        self.content, self.written = bytearray(), 0
        self.offsets: dict[bytes, int] = {}


class Uniforms:
    def __init__(self, native: Native) -> None:
        self._native, self.page = native, _Page(native)

    def place(self, contents: Sequence[bytes]) -> tuple[int, ...]:
        """Stores the contents and returns their offsets, which all lie in what is `page` afterwards."""
        page, offsets = self.page, []
        for content in contents:
            offset = page.offsets.get(content)
            if offset is None:
                offset = len(page.content)
                if offset + len(content) > _SIZE - BINDING_ALIGNMENT and offset:
                    self.flush()
                    self.page = _Page(self._native)
                    return self.place(contents)
                page.content += content + bytes(-len(content) % BINDING_ALIGNMENT)
                page.offsets[content] = offset
            offsets.append(offset)
        return tuple(offsets)

    def flush(self) -> None:
        """Writes the new contents. This must come before the submit of any dispatch that uses them."""
        page = self.page
        if page.written < len(page.content):
            self._native.write(page.handle, bytes(page.content[page.written :]), page.written)
            page.written = len(page.content)
