"""Cache layers that append in place. They stand in for transformers' own, which copy all at every token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

_LEAST_SPARE = 256  # The fewest spare positions that a new buffer gets, unless fewer are wanted.
_BLOCK, _LARGEST_CODE = 32, 127


class PreallocatedLayer(DynamicLayer):
    """A buffer is [positions, batch, heads, depth], so no stride depends on how much is filled or free."""

    BUFFERS: tuple[str, ...] = "key_buffer", "value_buffer"  # The keys' come first, and the values' as many.

    def __init__(self, stock: DynamicLayer) -> None:
        self.is_sliding = stock.is_sliding
        self.sliding_window: Any = getattr(stock, "sliding_window", None)  # An int if the layer slides.
        self.length = stock.get_seq_length()
        self.first = self.capacity = 0  # The position at which the buffers begin, and how many they hold.
        vars(self).update(dict.fromkeys(self.BUFFERS))

    def encode(self, states: Tensor) -> list[Tensor]:
        """Returns what the buffers hold for these keys or values."""
        return [states]

    def decode(self, parts: Sequence[Tensor]) -> Tensor:
        return parts[0]

    @property
    def buffers(self) -> list[Any]:
        return [getattr(self, name) for name in self.BUFFERS]

    @property
    def is_initialized(self) -> bool:  # type: ignore[override]
        return self.buffers[0] is not None

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        return self.decode(self.visible[: len(self.BUFFERS) // 2]) if self.is_initialized else None

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        return self.decode(self.visible[len(self.BUFFERS) // 2 :]) if self.is_initialized else None

    @property
    def visible(self) -> list[Tensor]:
        """The part of each buffer that the next query sees."""
        return self._views(self._oldest(), self.length) if self.is_initialized else []

    def _oldest(self) -> int:
        return torch.sym_max(self.length - self.sliding_window + 1, 0) if self.is_sliding else 0

    def _views(self, start: int, end: int) -> list[Tensor]:
        views = []
        for buffer in self.buffers:
            _, batch, heads, depth = buffer.shape
            step = batch * heads * depth
            offset = (start - self.first) * step if self.is_sliding else start * step
            strides = heads * depth, depth, step, 1
            views.append(buffer.as_strided((batch, heads, end - start, depth), strides, offset))
        return views

    def _allocate(self, parts: Sequence[Tensor]) -> None:
        for name, part in zip(self.BUFFERS, parts, strict=True):
            batch, heads, _, depth = part.shape
            setattr(self, name, part.new_empty(self.capacity, batch, heads, depth))

    def _write(self, parts: Sequence[Tensor], start: int, end: int) -> None:
        for view, part in zip(self._views(start, end), parts, strict=True):
            view.copy_(part)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        parts = self.encode(key_states) + self.encode(value_states)
        if not self.is_initialized:
            self._allocate(parts)
        oldest, start, end = self._oldest(), self.length, self.length + key_states.shape[2]
        if end - self.first > self.buffers[0].shape[0]:
            raise IndexError("the step adds more positions to the cache than it was given tokens")
        self._write(parts, start, end)
        self.length, views, half = end, self._views(oldest, end), len(parts) // 2
        return self.decode(views[:half]), self.decode(views[half:])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for part in self.visible:
            part.copy_(part.index_select(0, beam_idx))

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        oldest = self._oldest()
        return self.length - oldest + query_length, oldest

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return self.sliding_window if self.is_sliding else -1

    def move(self, parts: Sequence[Tensor], needed: int, wanted: int) -> None:
        """Moves to new buffers that take `needed` more positions, and `wanted` if that is not far more."""
        self.first = self._oldest()
        filled = self.length - self.first
        self.capacity = filled + min(wanted, needed + max((filled + needed) // 2, _LEAST_SPARE)) + 1
        if filled:
            self._allocate(parts)
            self._write(parts, self.first, self.length)

    @property
    def spare(self) -> int:
        return self.capacity - (self.length - self.first) - 1


class PackedLayer(PreallocatedLayer):
    """It holds a byte for each number, and the largest magnitude of each block, as GGUF's Q8_0 does.

    That magnitude is one of the numbers, so their dtype holds it exactly. A 127th of it might underflow.
    """

    BUFFERS = "key_buffer", "key_bounds", "value_buffer", "value_bounds"

    def encode(self, states: Tensor) -> list[Tensor]:
        depth = states.shape[-1]
        blocks = states.unflatten(-1, (-1, depth if depth % _BLOCK else _BLOCK)).float()
        bounds = blocks.abs().amax(-1, keepdim=True)
        codes = (blocks / bounds.clamp(min=torch.finfo(torch.float32).tiny) * _LARGEST_CODE).round()
        return [codes.to(torch.int8).flatten(-2), bounds.squeeze(-1).to(states.dtype)]

    def decode(self, parts: Sequence[Tensor]) -> Tensor:
        codes, bounds = parts
        blocks = codes.unflatten(-1, (bounds.shape[-1], -1))
        return (blocks * (bounds.float() / _LARGEST_CODE).unsqueeze(-1)).to(bounds.dtype).flatten(-2)
