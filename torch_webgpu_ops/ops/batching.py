"""Ways to fold the axis of a `vmap` into an op's own."""

from collections.abc import Sequence

import torch


def align_ranks(
    size: int, mapped: Sequence[bool], a: torch.Tensor, b: torch.Tensor, *rest: object
) -> list[object]:
    """Puts the mapped axis before all axes of both operands, for an op that broadcasts."""
    rank = max(a.dim() - mapped[0], b.dim() - mapped[1])
    pair = zip((a, b), mapped, strict=False)
    aligned = (t[(slice(None), *[None] * (rank + 1 - t.dim()))] if is_mapped else t for t, is_mapped in pair)
    return [*aligned, *rest]


def join_batch(size: int, is_mapped: bool, tensor: torch.Tensor | None) -> torch.Tensor | None:
    """Merges the mapped axis into the first, for an op whose first axis is a batch."""
    if tensor is None:
        return None
    return (tensor if is_mapped else tensor.expand(size, *tensor.shape)).flatten(0, 1)
