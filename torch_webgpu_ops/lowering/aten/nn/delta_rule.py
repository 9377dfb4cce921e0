"""Gated DeltaNet's recurrence as one private op, with no gradient."""

import torch
from torch import Tensor

from ....ir.splitting import Cut
from ...emit import launch
from ...stand_ins import define_whole
from ...table import Tensors, lowers

_EPSILON = 1e-6


def _empty(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor, past: Tensor, _: bool = False
) -> Tensors:
    return value.new_empty(value.shape), past.new_empty(past.shape)


def _token_by_token(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor, state: Tensor, normalizes: bool
) -> Tensors:
    pair = torch.stack([query, key]).repeat_interleave(value.shape[2] // key.shape[2], 3)
    if normalizes:
        pair = pair * (pair.square().sum(-1, keepdim=True) + _EPSILON).rsqrt()
    result = torch.empty_like(value)
    for token, (own_query, own_key) in enumerate(pair.unsqueeze(-2).unbind(2)):
        state = state * decay[:, token, :, None, None].exp()
        delta = (value[:, token, :, None] - own_key @ state) * rate[:, token, :, None, None]
        state = state + own_key.mT * delta
        result[:, token] = (own_query @ state).squeeze(-2) / key.shape[-1] ** 0.5
    return result, state


_TENSORS = "Tensor query, Tensor key, Tensor value, Tensor decay, Tensor rate, Tensor past"
gated_delta_rule = define_whole(
    "gated_delta_rule", f"({_TENSORS}, bool normalizes) -> (Tensor, Tensor)", _empty, _token_by_token
)


@lowers(gated_delta_rule)
def _lower(
    outputs: Tensors,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    rate: Tensor,
    past: Tensor,
    normalizes: bool,
) -> None:
    inputs = query, key, value, decay, rate, past
    launch("gated_delta_rule", inputs, outputs, {"normalizes": normalizes}, [Cut([0] * 6, [0, 0])])
