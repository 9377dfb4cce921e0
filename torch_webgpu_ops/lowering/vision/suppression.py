"""Which of some boxes, best first, survive non-maximum suppression, as one private op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...ir.node import Node, apply
from ..emit import launch
from ..rows import Rows, over_row
from ..stand_ins import define_whole
from ..table import aten, lowers
from ..tape import ACTIVE

_BITS = 32


def _shared_part(first: Any, second: Any, larger: Callable[..., Any], smaller: Callable[..., Any]) -> Any:
    """Returns the intersection over the union. A box is four tensors, or four expressions."""
    sides = [
        larger(smaller(first[at + 2], second[at + 2]) - larger(first[at], second[at]), 0) for at in (0, 1)
    ]
    areas, shared = [(box[2] - box[0]) * (box[3] - box[1]) for box in (first, second)], sides[0] * sides[1]
    return shared / (areas[0] + areas[1] - shared)


def _box_by_box(boxes: Tensor, threshold: float) -> Tensor:
    is_kept = boxes.new_ones(len(boxes), dtype=torch.bool)
    for place, box in enumerate(boxes):
        if is_kept[place]:
            shared = _shared_part(box, boxes[place + 1 :].T, torch.clamp_min, torch.clamp_max)
            is_kept[place + 1 :] &= ~(shared > threshold)
    return is_kept


survivors = define_whole(
    "survivors",
    "(Tensor boxes, Scalar threshold) -> Tensor",
    lambda boxes, _: boxes.new_empty(boxes.shape[0], dtype=torch.bool),
    _box_by_box,
)


def _overlapping(rows: Rows, first: Tensor, second: Tensor, threshold: float) -> Node:
    left, right = ([rows.load(side) for side in box.unbind(-1)] for box in (first, second))
    overlap: Node = _shared_part(left, right, Node.at_least, Node.at_most) > threshold
    return overlap


def _as_words(flags: Tensor, value_in: Callable[[Rows], Node]) -> Tensor:
    """Packs a truth value for each place in the shape of `flags`, whose last axis is a word's bits."""
    rows, words = Rows(flags, -1), flags.new_empty(flags.shape[:-1], dtype=torch.uint32)
    bit = apply("shift_left", value_in(rows).as_kind("i64"), rows.position().as_kind("i64"))
    rows.emit(rows.each_row(words, over_row("add", bit.as_kind("u32"))))
    return words


def _batch(boxes: Tensor, earlier: Tensor, is_kept: Tensor, threshold: float) -> Tensor:
    """Returns which survive, given the earlier boxes and which of those have. The boxes fill whole words."""
    count, by_word = boxes.shape[0], boxes.unflatten(0, (-1, _BITS))
    rows = Rows(is_kept.expand(count, -1), -1)
    is_beaten = boxes.new_empty(count, dtype=torch.bool)
    beats = rows.load(is_kept) & _overlapping(rows, earlier, boxes.unsqueeze(1), threshold)
    rows.emit(rows.each_row(is_beaten, over_row("maximum", beats)))
    beaten = _as_words(by_word[..., 0], lambda rows: rows.load(is_beaten.view(-1, _BITS)))
    pairs = by_word[..., 0].expand(count, -1, -1)
    overlaps = _as_words(pairs, lambda rows: _overlapping(rows, boxes[:, None, None], by_word, threshold))
    launch("suppression", [beaten, overlaps], [kept := torch.empty_like(beaten)], {})
    return (kept.long().unsqueeze(1) >> torch.arange(_BITS, device=boxes.device) & 1).flatten().bool()


@lowers(survivors)
def _lower(out: Tensor, boxes: Tensor, threshold: float) -> None:
    at_once = _BITS * ACTIVE.get().graph.target.manifest("suppression").tunables["WORDS"]
    boxes, is_kept = aten.constant_pad_nd(boxes, [0, 0, 0, -boxes.shape[0] % _BITS]), out[:0]
    while (done := is_kept.shape[0]) < boxes.shape[0]:
        is_kept = torch.cat([is_kept, _batch(boxes[done : done + at_once], boxes[:done], is_kept, threshold)])
    out.copy_(is_kept[: out.shape[0]])
