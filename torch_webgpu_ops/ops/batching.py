"""Ways to fold the axis of a `vmap` into an op's own."""

from collections.abc import Sequence
from typing import Any

import torch


def align_ranks(size: int, mapped: Sequence[bool], a: torch.Tensor, b: torch.Tensor, *rest: Any) -> list[Any]:
    """For ops that broadcast: the mapped axis comes to lie before all axes of both operands."""
    rank = max(a.dim() - mapped[0], b.dim() - mapped[1])
    pair = zip((a, b), mapped, strict=False)
    return [
        *(t[(slice(None), *[None] * (rank + 1 - t.dim()))] if is_mapped else t for t, is_mapped in pair),
        *rest,
    ]


def join_batch(size: int, is_mapped: bool, tensor: torch.Tensor | None) -> torch.Tensor | None:
    """For ops whose first axis is a batch."""
    return (
        None
        if tensor is None
        else (tensor if is_mapped else tensor.expand(size, *tensor.shape)).flatten(0, 1)
    )
