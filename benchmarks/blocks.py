"""Packed weights of random blocks, which need no floats, no encoder and no importance matrix."""

import math
from collections.abc import Sequence
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

_DRAWN = 1 << 17


def stock_of_blocks(kind: Kind, width: int) -> Any:
    """Returns blocks whose weights keep the size of a layer's input, roughly."""
    drawn = np.random.default_rng(0).integers(
        256, size=(_DRAWN, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8
    )
    with np.errstate(all="ignore"):
        sizes = np.sqrt(np.square(gguf.dequantize(drawn, kind)).mean(1) * width)
    return drawn[(sizes > 0.4) & (sizes < 1.6)]


def random_blocks(stock: Any, kind: Kind, shape: Sequence[int], random: np.random.Generator) -> Any:
    picks = random.integers(len(stock), size=math.prod(shape) // gguf.GGML_QUANT_SIZES[kind][0])
    return stock[picks].reshape(*shape[:-1], -1)
