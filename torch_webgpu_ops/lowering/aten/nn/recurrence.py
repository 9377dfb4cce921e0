"""Some steps of an LSTM's or a GRU's layer as one private op. specs/recurrence.json has the layouts."""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ....ir.splitting import Cut
from ...emit import launch
from ...stand_ins import define, define_whole
from ...table import Tensors, lowers


def _gates(inputs: Tensor, weights: Tensor, states: Tensor) -> Tensor:
    shares = F.linear(states[..., 0], weights.flatten(0, 1)).unflatten(-1, weights.shape[:2])
    return inputs + F.pad(shares, (0, 0, 0, 4 - weights.shape[0]))


def _advanced(gates: Tensor, state: Tensor, live: Tensor, cell: str) -> Tensor:
    (first, second, third, fourth), (output, memory) = gates.unbind(-2), state.unbind(-1)
    if cell == "lstm":
        memory = second.sigmoid() * memory + first.sigmoid() * third.tanh()
        parts = [fourth.sigmoid() * memory.tanh(), memory]
    else:
        candidate = (fourth + first.sigmoid() * third).tanh()
        parts = [candidate + second.sigmoid() * (output - candidate), torch.zeros_like(memory)]
    return torch.stack(parts, -1).where(live[:, None, None], state)


def _step_by_step(inputs: Tensor, weights: Tensor, live: Tensor, state: Tensor, cell: str) -> Tensor:
    states = []
    for own_inputs, own_live in zip(inputs, live, strict=True):
        states.append(state := _advanced(_gates(own_inputs, weights, state), state, own_live, cell))
    return torch.stack(states)


def _back_step_by_step(
    grad: Tensor, gates: Tensor, weights: Tensor, live: Tensor, before: Tensor, cell: str
) -> Tensors:
    slopes, carried = torch.empty_like(gates), torch.zeros_like(before[0])
    for step in reversed(range(len(gates))):
        advance = functools.partial(_advanced, live=live[step], cell=cell)
        slopes[step], carried = torch.func.vjp(advance, gates[step], before[step])[1](carried + grad[step])
        carried[..., 0] += torch.einsum("bgk,guk->bu", slopes[step, :, : len(weights)], weights)
    return slopes, carried


_slopes = define_whole(
    "recurrence_gradient",
    "(Tensor grad, Tensor gates, Tensor weights, Tensor live, Tensor before, str cell) -> (Tensor, Tensor)",
    lambda grad, gates, *_: (gates.new_empty(gates.shape), grad.new_empty(grad.shape[1:])),
    _back_step_by_step,
)


def _gradients(
    needs: Sequence[bool],
    grad: Tensor,
    inputs: Tensor,
    weights: Tensor,
    live: Tensor,
    first: Tensor,
    cell: str,
    states: Tensor,
) -> Sequence[Tensor | None]:
    """With all states known, the gates of all steps are one product. So the forward pass keeps none."""
    before = torch.cat([first.unsqueeze(0), states[:-1]])
    slopes, of_first = _slopes(grad, _gates(inputs, weights, before), weights.mT, live, before, cell)
    if not needs[1]:
        return slopes, None, None, of_first
    of_weights = slopes.flatten(2).flatten(0, 1)[:, : weights.shape[:2].numel()].T @ before[..., 0].flatten(
        0, 1
    )
    return slopes, of_weights.view(weights.shape), None, of_first


recurrence = define(
    "recurrence",
    "(Tensor inputs, Tensor weights, Tensor live, Tensor first, str cell) -> Tensor",
    lambda inputs, weights, live, first, cell: first.new_empty(inputs.shape[0], *first.shape),
    _step_by_step,
    _gradients,
    keeps_result=True,
)


@lowers(recurrence)
def _lower(out: Tensor, inputs: Tensor, weights: Tensor, live: Tensor, first: Tensor, cell: str) -> None:
    launch("recurrence", [inputs, weights, live, first], [out], {"cell": cell}, [Cut([1, None, 1, 0], [1])])


@lowers(_slopes)
def _lower_gradient(
    outs: Tensors, grad: Tensor, gates: Tensor, weights: Tensor, live: Tensor, before: Tensor, cell: str
) -> None:
    inputs = grad, gates, weights, live, before
    launch("recurrence_gradient", inputs, outs, {"cell": cell}, [Cut([1, 1, None, 1, 1], [1, 0])])
