"""Attention and its gradient as matrix products, with a bounded part of the scores in memory at a time."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ....symbolic.numbers import as_numbers, specialized
from ...custom import launch_op
from ...table import Tensors, aten

_MOST_SCORES = 1 << 24  # In float32 they take 64 MiB.
_CAUSAL_ROWS = 512  # Shorter parts would skip more hidden keys, but make poorer products.
# Weights are rounded this much larger, so that those of a long row stay above float16's subnormals.
_GAIN = 2.0**14
_NEGLIGIBLE = 2.0**-27  # In bfloat16, a smaller weight would send its product to the slow, exact tiles.


class Operands(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    causal: bool
    scale: float


class _Part(NamedTuple):
    """Some rows of some heads. The query heads that share a key head count as more rows of that one."""

    batches: slice
    heads: slice  # Of the keys.
    rows: slice
    keys: slice
    group: int

    def by_query(self, tensor: Tensor) -> Tensor:
        """Returns a view of [batches, heads, group, rows, any]."""
        return tensor.unflatten(1, (-1, self.group))[self.batches, self.heads, :, self.rows]

    def rows_of(self, tensor: Tensor) -> Tensor:
        return self.by_query(tensor).flatten(2, 3)

    def by_key(self, tensor: Tensor) -> Tensor:
        return tensor[self.batches, self.heads, self.keys]


def _stretches(length: int, most: int) -> list[slice]:
    return [slice(start, min(start + most, length)) for start in range(0, length, most)]


def _parts(operands: Operands) -> Iterator[_Part]:
    batches, all_heads, queries, _, _, heads, keys, _ = specialized(
        as_numbers((*operands.query.shape, *operands.key.shape))
    )
    group = all_heads // heads
    rows = min(
        max(_MOST_SCORES // (group * keys) // 128 * 128, 128),
        _CAUSAL_ROWS if operands.causal else queries,
        queries,
    )
    together = max(_MOST_SCORES // (group * rows * keys), 1)
    axes = (
        _stretches(batches, max(together // heads, 1)),
        _stretches(heads, together),
        _stretches(queries, rows),
    )
    for place in itertools.product(*axes):
        yield _Part(*place, slice(0, min(place[2].stop, keys) if operands.causal else keys), group)


def _product(a: Tensor, b: Tensor, alpha: float = 1.0) -> Tensor:
    """Returns the sums in float32."""
    out = a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=torch.float32)
    launch_op("fused_matmul", [out], a, b, alpha)
    return out


def _weights(part: _Part, operands: Operands) -> Tensor:
    query, key, _, mask, causal, scale = operands
    scores = _product(part.rows_of(query), part.by_key(key).mT, scale).unflatten(2, (part.group, -1))
    if causal:
        rows, keys = (
            torch.arange(axis.start, axis.stop, device=scores.device) for axis in (part.rows, part.keys)
        )
        mask = keys <= rows[:, None]
    elif mask is not None:
        mask = part.by_query(mask.expand(*query.shape[:3], key.shape[2]))
    if mask is not None:
        scores = torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights: Tensor = aten._safe_softmax(scores.flatten(2, 3), -1)
    return weights.masked_fill(weights < _NEGLIGIBLE, 0) if query.dtype == torch.bfloat16 else weights


def attend(out: Tensor, operands: Operands) -> None:
    for part in _parts(operands):
        weights = (_weights(part, operands) * _GAIN).to(out.dtype)
        result = _product(weights, part.by_key(operands.value), 1 / _GAIN)
        part.by_query(out).copy_(result.unflatten(2, (part.group, -1)))


def pull_back(outs: Tensors, grad: Tensor, operands: Operands) -> None:
    query, key, value, _, _, scale = operands
    of_query, of_key, of_value = outs[0], *(out.new_zeros(out.shape, dtype=torch.float32) for out in outs[1:])
    unit: Tensor | float = 1.0
    if grad.dtype == torch.float16:  # In this unit no score's slope passes 2^15, and few are subnormal.
        largest = grad.abs().amax().float() * value.abs().amax().float()
        unit = largest.clamp(min=2.0**-48) * (value.shape[3] / _GAIN)
    for part in _parts(operands):
        weights, incoming = _weights(part, operands), part.rows_of(grad)
        slopes = _product(incoming, part.by_key(value).mT)
        slopes = (weights * (slopes - (weights * slopes).sum(-1, keepdim=True)) / unit).to(grad.dtype)
        part.by_key(of_value).add_(_product((weights * _GAIN).to(grad.dtype).mT, incoming, 1 / _GAIN))
        part.by_key(of_key).add_(_product(slopes.mT, part.rows_of(query), scale) * unit)
        rows = _product(slopes, part.by_key(key), scale) * unit
        part.by_query(of_query).copy_(rows.unflatten(2, (part.group, -1)))
    outs[1].copy_(of_key)
    outs[2].copy_(of_value)
