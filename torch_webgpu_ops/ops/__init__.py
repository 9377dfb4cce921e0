"""One file per op: its schema, what it accepts, what it means in torch, and its gradient."""

from . import (  # noqa: F401 (each registers its op as it is imported)
    add,
    bitshift,
    expand_blocks,
    fused_matmul,
    grid_sample,
    grouped_quantized_matmul,
    ngram_hash_mapping,
    quantized_matmul,
)

# isort: split
from . import autocast  # noqa: F401 (it needs the ops)
