"""The sums over CTC's paths as one private op. specs/ctc.json has the layouts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ....ir.splitting import Cut
from ...emit import launch
from ...stand_ins import define_whole
from ...table import lowers

IMPOSSIBLE = -1e30  # It stands for the logarithm of zero.


def _frame_by_frame(scores: Tensor, skips: Tensor, extents: Tensor, backwards: bool) -> Tensor:
    paths, mirrored = torch.full_like(scores, IMPOSSIBLE), [0, 1] if backwards else []
    for sequence, (frames, states) in enumerate(extents.tolist()):
        own, may_skip = scores[sequence, :frames, :states].flip(mirrored), skips[sequence, :states]
        may_skip = may_skip.flip(0).roll(2) if backwards else may_skip
        arrivals = torch.where(torch.arange(states, device="cpu") < 2, 0, IMPOSSIBLE)
        for frame in own:
            ways = F.pad(frame.add_(arrivals).clamp_(min=IMPOSSIBLE), (2, 0), value=IMPOSSIBLE)
            arrivals = ways[2:].logaddexp(ways[1:-1]).logaddexp(ways[:-2].where(may_skip, IMPOSSIBLE))
        paths[sequence, :frames, :states] = own.flip(mirrored)
    return paths


ctc_paths = define_whole(
    "ctc_paths",
    "(Tensor scores, Tensor skips, Tensor extents, bool backwards) -> Tensor",
    lambda scores, *_: scores.new_empty(scores.shape),
    _frame_by_frame,
)


@lowers(ctc_paths)
def _lower(out: Tensor, scores: Tensor, skips: Tensor, extents: Tensor, backwards: bool) -> None:
    launch("ctc", [scores, skips, extents], [out], {"backwards": backwards}, [Cut([0, 0, 0], [0])])
