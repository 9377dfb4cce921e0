"""Cache layers that append in place. They stand in for transformers' own, which copy all at every token."""

from typing import Any

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

_LEAST_SPARE = 256  # The fewest spare positions that a new buffer gets, unless fewer are wanted.


class PreallocatedLayer(DynamicLayer):
    """A buffer is [positions, batch, heads, depth], so no stride depends on how much is filled or free."""

    def __init__(self, stock: DynamicLayer) -> None:
        self.is_sliding = stock.is_sliding
        self.sliding_window: Any = getattr(stock, "sliding_window", None)  # An int if the layer slides.
        self.length = stock.get_seq_length()
        self.first = self.capacity = 0  # The position at which the buffers begin, and how many they hold.
        self.key_buffer: torch.Tensor | None = None
        self.value_buffer: torch.Tensor | None = None

    @property
    def is_initialized(self) -> bool:  # type: ignore[override]
        return self.key_buffer is not None

    @property
    def keys(self) -> torch.Tensor | None:  # type: ignore[override]
        return self._visible(self.key_buffer)

    @property
    def values(self) -> torch.Tensor | None:  # type: ignore[override]
        return self._visible(self.value_buffer)

    def _visible(self, buffer: torch.Tensor | None) -> torch.Tensor | None:
        return None if buffer is None else self._view(buffer, self._oldest(), self.length)

    def _oldest(self) -> int:
        """The first position that the next query sees."""
        return torch.sym_max(self.length - self.sliding_window + 1, 0) if self.is_sliding else 0

    def _view(self, buffer: torch.Tensor, start: int, end: int) -> torch.Tensor:
        _, batch, heads, depth = buffer.shape
        step = batch * heads * depth
        offset = (start - self.first) * step if self.is_sliding else start * step
        return buffer.as_strided((batch, heads, end - start, depth), (heads * depth, depth, step, 1), offset)

    def _new_buffer(self, states: torch.Tensor) -> torch.Tensor:
        batch, heads, _, depth = states.shape
        return states.new_empty(self.capacity, batch, heads, depth)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: object, **kwargs: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self.key_buffer is None or self.value_buffer is None:
            self.key_buffer, self.value_buffer = self._new_buffer(key_states), self._new_buffer(value_states)
        oldest, start, end = self._oldest(), self.length, self.length + key_states.shape[2]
        if end - self.first > self.key_buffer.shape[0]:
            raise IndexError("the step adds more positions to the cache than it was given tokens")
        self._view(self.key_buffer, start, end).copy_(key_states)
        self._view(self.value_buffer, start, end).copy_(value_states)
        self.length = end
        return self._view(self.key_buffer, oldest, end), self._view(self.value_buffer, oldest, end)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        for states in (self.keys, self.values):
            if states is not None:
                states.copy_(states.index_select(0, beam_idx))

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        oldest = self._oldest()
        return self.length - oldest + query_length, oldest

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return self.sliding_window if self.is_sliding else -1

    def move(self, keys: Any, values: Any, needed: int, wanted: int) -> None:
        """Moves to new buffers that take `needed` more positions, and `wanted` if that is not far more."""
        self.first = self._oldest()
        filled = self.length - self.first
        self.capacity = filled + min(wanted, needed + max((filled + needed) // 2, _LEAST_SPARE)) + 1
        if filled:
            self.key_buffer, self.value_buffer = self._new_buffer(keys), self._new_buffer(values)
            self._view(self.key_buffer, self.first, self.length).copy_(keys)
            self._view(self.value_buffer, self.first, self.length).copy_(values)

    @property
    def spare(self) -> int:
        return self.capacity - (self.length - self.first) - 1


def _is_replaceable(layer: object) -> bool:
    is_stock = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
    return is_stock and not getattr(layer, "record_past", False)


class PreallocatedCache:
    """A cache whose stock layers are swapped for preallocated ones, until `vacate`."""

    def __init__(self, cache: object, needed: int, wanted: int, chunk: int | None = None) -> None:
        """If what is needed comes in chunks, a layer that slides makes room for only one."""
        cache = getattr(cache, "self_attention_cache", cache)
        self._layers: list[Any] = [] if getattr(cache, "offloading", True) else getattr(cache, "layers", [])
        self._stock = {index: layer for index, layer in enumerate(self._layers) if _is_replaceable(layer)}
        self._spare = 0
        try:
            for index, stock in self._stock.items():
                layer = PreallocatedLayer(stock)
                layer.move(stock.keys, stock.values, chunk if chunk and layer.is_sliding else needed, wanted)
                self._layers[index] = layer
                if layer.length:
                    stock.keys = stock.values = None
        except BaseException:
            self.vacate()
            raise

    @property
    def layers(self) -> list[Any]:
        return [self._layers[index] for index in self._stock]

    @property
    def is_whole(self) -> bool:
        """Whether the cache has no layer of another kind."""
        return 0 < len(self._stock) == len(self._layers)

    def reserve(self, count: int, wanted: int) -> None:
        """Makes sure of the capacity for so many more positions. It is called before each step."""
        if self._spare < count and (layers := self.layers):
            # Without this copy, the kernel that moves buffers would compile in the middle of a text.
            if layers[0].is_initialized:
                layers[0].key_buffer[:2].clone()
            for layer in layers:
                if layer.spare < count:
                    layer.move(layer.keys, layer.values, count, wanted)
            self._spare = min(layer.spare for layer in layers)
        self._spare -= count

    def shift(self, change: int) -> None:
        """Changes the number of positions that count as filled."""
        for layer in self.layers:
            if layer.is_initialized:
                layer.length += change

    def vacate(self) -> None:
        """Puts the stock layers back, with views of the buffers. They never write into what they hold."""
        for index, stock in self._stock.items():
            layer, self._layers[index] = self._layers[index], stock
            if layer is not stock and layer.is_initialized:
                keys, values = layer.keys, layer.values
                if not stock.is_initialized:
                    stock.lazy_initialization(keys, values)
                stock.keys, stock.values = keys, values
                if stock.is_sliding:
                    stock.cumulative_length = layer.length
        self._stock = {}
