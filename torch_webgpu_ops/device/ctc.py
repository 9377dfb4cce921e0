"""`ctc_loss` and its gradient. Their lengths are on the host, so they are checked there."""

import math
from collections.abc import Sequence
from types import NotImplementedType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..lowering.aten.nn.ctc import IMPOSSIBLE, ctc_paths
from ..lowering.table import aten
from .counted import or_on_cpu

Lengths = Tensor | Sequence[int]


def _on_host(lengths: Lengths) -> Tensor:
    return torch.as_tensor(lengths, dtype=torch.int64, device="cpu").flatten()


def _is_usual(chances: Tensor, targets: Tensor, frames: Tensor, counts: Tensor, blank: int) -> bool:
    if (
        chances.dim() != 3
        or chances.dtype != torch.float32
        or not chances.numel()
        or targets.dim() not in (1, 2)
    ):
        return False
    if not len(frames) == len(counts) == chances.shape[1] or targets.dtype not in (torch.int64, torch.int32):
        return False
    has_labels = (
        len(targets) == counts.sum()
        if targets.dim() == 1
        else len(targets) == len(counts) and counts.max() <= targets.shape[1]
    )
    return bool(
        has_labels
        and 0 <= blank < chances.shape[2]
        and counts.min() >= 0 <= frames.min()
        and frames.max() <= len(chances)
    )


def _trellis(
    chances: Tensor, targets: Tensor, frames: Tensor, counts: Tensor, blank: int
) -> tuple[Tensor, ...]:
    """Returns each state's class, and then the arguments of `ctc_paths`."""
    places = torch.arange(2 * int(counts.max()) + 1, device="cpu")
    starts = (
        counts.cumsum(0) - counts
        if targets.dim() == 1
        else torch.arange(len(counts), device="cpu") * targets.shape[1]
    )
    is_label = (places % 2 == 1) & (places < 2 * counts.unsqueeze(1))
    picks = torch.where(is_label, starts.unsqueeze(1) + places // 2, -1)
    classes = F.pad(targets.flatten().long(), (0, 1), value=blank)[picks.to(chances.device)]
    classes = classes.unsqueeze(1).expand(-1, len(chances), -1)
    extents = torch.stack([frames, 2 * counts + 1], 1).to(chances.device, torch.int32)
    return (
        classes,
        chances.transpose(0, 1).gather(2, classes),
        classes[:, 0] != classes[:, 0].roll(2, 1),
        extents,
    )


def _loss(
    chances: Tensor,
    targets: Tensor,
    frames: Lengths,
    counts: Lengths,
    blank: int = 0,
    zeroes_infinity: bool = False,
) -> tuple[Tensor, Tensor] | NotImplementedType:
    arguments = chances, targets, _on_host(frames), _on_host(counts), blank
    if not _is_usual(*arguments):
        return NotImplemented
    _, scores, skips, extents = _trellis(*arguments)
    paths, (last_frame, last_state) = ctc_paths(scores, skips, extents, False), (extents.long() - 1).unbind(1)
    final = paths[torch.arange(len(paths), device=paths.device), last_frame]
    is_end = (last_state.unsqueeze(1) - torch.arange(paths.shape[2], device=paths.device)) < 2
    total = final.where(is_end, IMPOSSIBLE).logsumexp(1).masked_fill((last_frame < 0) & (last_state == 0), 0)
    return (-total).masked_fill(total <= IMPOSSIBLE / 2, math.inf), paths


def _gradient(
    grad: Tensor,
    chances: Tensor,
    targets: Tensor,
    frames: Lengths,
    counts: Lengths,
    losses: Tensor,
    paths: Tensor,
    *options: Any,
) -> Tensor | NotImplementedType:
    """As torch's does, it holds only for chances that come from a log softmax."""
    blank, zeroes_infinity = (*options, False)[:2]
    arguments = chances, targets, _on_host(frames), _on_host(counts), blank
    if not _is_usual(*arguments):
        return NotImplemented
    classes, scores, skips, extents = _trellis(*arguments)
    through = paths + ctc_paths(scores, skips, extents, True) - scores.clamp(min=IMPOSSIBLE)
    shares = (through + losses.view(-1, 1, 1)).exp()
    expected = torch.zeros_like(chances).transpose(0, 1).scatter_add_(2, classes, shares).transpose(0, 1)
    slopes = (chances.exp() - expected) * grad.view(-1, 1)
    slopes = slopes.masked_fill(losses.isinf().view(-1, 1), 0 if zeroes_infinity else math.nan)
    is_past_end = torch.arange(len(chances), device=chances.device).view(-1, 1, 1) >= extents[:, :1]
    return slopes.masked_fill(is_past_end, 0).contiguous()


KERNELS = {
    op: or_on_cpu(op, kernel)
    for packet, kernel in ((aten._ctc_loss, _loss), (aten._ctc_loss_backward, _gradient))
    for op in (packet.default, packet.Tensor)
}
