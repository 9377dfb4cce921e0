"""Swaps a cache's layers for ours while a text is generated, and keeps room in them."""

from typing import Any

from transformers import GenerationConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from .kv_layers import PreallocatedLayer


def asks_for_packing(config: GenerationConfig) -> bool:
    """A `cache_config` names a package and a number of bits, so such a cache is left to transformers."""
    return config.cache_implementation == "quantized" and not config.cache_config


def _is_replaceable(layer: object) -> bool:
    is_stock = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
    return is_stock and not getattr(layer, "record_past", False)


class PreallocatedCache:
    """A cache whose stock layers are swapped for preallocated ones, until `vacate`."""

    def __init__(
        self, cache: object, kind: type[PreallocatedLayer], needed: int, wanted: int, chunk: int | None = None
    ) -> None:
        """If what is needed comes in chunks, a layer that slides makes room for only one."""
        cache = getattr(cache, "self_attention_cache", cache)
        self._layers: list[Any] = [] if getattr(cache, "offloading", True) else getattr(cache, "layers", [])
        self._stock = {index: layer for index, layer in enumerate(self._layers) if _is_replaceable(layer)}
        self.spare = 0  # The positions that every layer is known to have room for.
        try:
            for index, stock in self._stock.items():
                layer = kind(stock)
                parts = layer.encode(stock.keys) + layer.encode(stock.values) if layer.length else []
                layer.move(parts, chunk if chunk and layer.is_sliding else needed, wanted)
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
        if self.spare < count and (layers := self.layers):
            # Without this copy, the kernel that moves buffers would compile in the middle of a text.
            for buffer in layers[0].buffers if layers[0].is_initialized else ():
                buffer[:2].clone()
            for layer in layers:
                if layer.spare < count:
                    layer.move(layer.visible, count, wanted)
            self.spare = min(layer.spare for layer in layers)
        self.spare -= count

    def shift(self, change: int) -> None:
        """Changes the number of positions that count as filled."""
        for layer in self.layers:
            if layer.is_initialized:
                layer.length += change

    def vacate(self) -> None:
        """Puts the stock layers back, with views of the buffers, or unpacked. They never write into it."""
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
