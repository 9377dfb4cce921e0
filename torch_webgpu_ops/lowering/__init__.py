"""ATen ops -> steps. An op runs once on meta tensors, and what it would do is written down."""

from . import copies, custom, decomposed, elementwise, indexing, norms, products, random, reductions, whole

__all__ = [
    "copies",
    "custom",
    "decomposed",
    "elementwise",
    "indexing",
    "norms",
    "products",
    "random",
    "reductions",
    "whole",
]
