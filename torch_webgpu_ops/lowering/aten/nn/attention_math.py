"""Attention as torch's ops give it: for the CPU, a mask's gradient, and gradients of gradients."""

import math

import torch
from torch import Tensor

from ...table import aten

_WORD = 2**32 - 1


def _mixed(word: Tensor) -> Tensor:
    word = word & _WORD
    first = (word ^ (word >> 16)) * 0x85EBCA6B & _WORD
    second = (first ^ (first >> 13)) * 0xC2B2AE35 & _WORD
    return second ^ (second >> 16)


def _kept(seed: Tensor, chance: float, queries: torch.Size, keys: int) -> Tensor:
    """Tells which weights dropout keeps, by the same hash as wgsl/attention/dropout.wgsl.jinja."""
    lines, columns = (torch.arange(count, device=seed.device) for count in (math.prod(queries), keys))
    draws = _mixed(_mixed(lines + seed[0]).view(*queries, 1) ^ _mixed(columns + seed[1])) >> 8
    return draws >= math.floor(chance * 2**24)


def attention_in_parts(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    causal: bool,
    scale: float,
    chance: float,
) -> Tensor:
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -math.inf)
    wide = (tensor.float() for tensor in (query, key, value))
    result, weights = aten._scaled_dot_product_attention_math(
        *wide, mask, 0.0, causal, scale=scale, enable_gqa=True
    )
    if seed is not None:
        weights = weights * _kept(seed, chance, query.shape[:3], key.shape[2]) / (1 - chance)
        result = weights @ value.float().repeat_interleave(query.shape[1] // value.shape[1], 1)
    return result.to(query.dtype)
