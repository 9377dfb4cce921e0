"""ATen ops -> steps. An op runs once on meta tensors, and what it would do is written down."""

from . import (
    attention,
    copies,
    custom,
    decomposed,
    elementwise,
    indexing,
    layouts,
    norms,
    products,
    random,
    reductions,
    sorting,
)

__all__ = [
    "attention",
    "copies",
    "custom",
    "decomposed",
    "elementwise",
    "indexing",
    "layouts",
    "norms",
    "products",
    "random",
    "reductions",
    "sorting",
]
