"""`nn.LSTM`, `nn.GRU` and their cells, which replace torch's definitions, gradient and all.

A layer is one product for all its inputs, and then one dispatch for each step.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..lowering.aten.nn.recurrence import recurrence
from ..lowering.stand_ins import FLOATS, is_transformed
from ..lowering.table import Tensors, aten
from ..torch_private import OpOverload
from .eager import Kernel

_STEPS_AT_ONCE = 64  # Each count of steps is a program of its own, so a sequence goes in pieces.


def _inputs(x: Tensor, weight: Tensor, biases: Tensors, cell: str) -> Tensor:
    """Returns each gate without the state's product."""
    if cell == "lstm":
        return F.linear(x, weight, biases[0] + biases[1] if biases else None).unflatten(-1, (4, -1))
    # The reset gate scales the state's share of the candidate with its bias, so that has a slot of its own.
    units = weight.shape[0] // 3
    of_input, of_state = biases or weight.new_zeros(2, 3 * units)
    bias = torch.cat(
        [of_input[: 2 * units] + of_state[: 2 * units], of_state[2 * units :], of_input[2 * units :]]
    )
    shares = F.linear(x, weight).unflatten(-1, (3, -1))
    gates = torch.cat([F.pad(shares[..., :2, :], (0, 0, 0, 1)), shares[..., 2:, :]], -2)
    return gates + bias.view(4, -1).to(gates.dtype)


def _layer(x: Tensor, live: Tensor, first: Tensors, params: Tensors, cell: str) -> tuple[Tensor, Tensors]:
    """Returns the outputs and the last state of one direction."""
    of_input, weights, *biases = params
    projection = biases.pop() if len(biases) % 2 else None
    inputs, output = _inputs(x, of_input, biases, cell), first[0]
    dtype, units = inputs.dtype, inputs.shape[-1]
    if projection is not None:
        # The state stays unprojected, and the weights take the projection in. The first output is an input.
        is_first = (live & (live.cumsum(0) == 1))[..., None, None]
        inputs = inputs + F.linear(output, weights).view(-1, 4, units) * is_first
        output, weights = torch.zeros_like(first[1]), weights @ projection
    state, pieces = torch.stack([output.float(), first[-1].float()], -1), []
    weights = weights.float().view(-1, units, units)
    for own_inputs, own_live in zip(
        inputs.float().split(_STEPS_AT_ONCE), live.split(_STEPS_AT_ONCE), strict=True
    ):
        pieces.append((states := recurrence(own_inputs, weights, own_live, state, cell))[..., 0])
        state = states[-1]
    outputs, last = torch.cat(pieces).to(dtype), list(state.to(dtype).unbind(-1)[: len(first)])
    if projection is not None:
        outputs, last[0] = F.linear(outputs, projection), F.linear(last[0], projection)
    return outputs, last


def _layers(
    x: Tensor,
    live: Tensor,
    first: Tensors,
    params: Tensors,
    cell: str,
    count: int,
    dropout: float,
    trains: bool,
    is_two_way: bool,
) -> Tensors:
    directions, lasts = 1 + is_two_way, []
    each = len(params) // (count * directions)
    for layer in range(count):
        x, outputs = F.dropout(x, dropout if layer else 0, trains), []
        for at in range(layer * directions, (layer + 1) * directions):
            turned = (lambda tensor: tensor.flip(0)) if at % directions else (lambda tensor: tensor)
            own = [part[at] for part in first], params[at * each : (at + 1) * each]
            output, last = _layer(turned(x), turned(live), *own, cell)
            outputs.append(turned(output))
            lasts.append(last)
        x = torch.cat(outputs, -1) if is_two_way else outputs[0]
    return x, *map(torch.stack, zip(*lasts, strict=True))


def _as_parts(first: Tensor | Tensors) -> Tensors:
    return [first] if isinstance(first, Tensor) else first


def _padded(
    cell: str, x: Tensor, first: Tensor | Tensors, params: Tensors, _: bool, *options: Any
) -> Tensors:
    is_batch_first, options = options[-1], options[:-1]
    x = x.transpose(0, int(is_batch_first))
    outputs, *last = _layers(
        x, x.new_ones(x.shape[:2], dtype=torch.bool), _as_parts(first), params, cell, *options
    )
    return outputs.transpose(0, int(is_batch_first)), *last


def _packed(
    cell: str, data: Tensor, counts: Tensor, first: Tensor | Tensors, params: Tensors, _: bool, *options: Any
) -> Tensors:
    """The counts of each step's sequences are on the CPU, so the padded places are worked out there."""
    live = torch.arange(int(counts[0]), device="cpu") < counts.unsqueeze(1)
    places = live.flatten().nonzero()[:, 0].to(data.device)
    x = data.new_zeros(live.numel(), data.shape[1]).index_copy(0, places, data).unflatten(0, live.shape)
    outputs, *last = _layers(x, live.to(data.device), _as_parts(first), params, cell, *options)
    return outputs.flatten(0, 1).index_select(0, places), *last


def _network(op: OpOverload, kernel: Kernel, x: Tensor, *args: Any) -> Tensors:
    lists: Sequence[Tensors] = [_as_parts(arg) for arg in args if isinstance(arg, Tensor | list)][-2:]
    is_alike = torch.is_autocast_enabled(x.device.type) or all(
        t.dtype == x.dtype for t in itertools.chain(*lists)
    )
    if x.dtype not in FLOATS or not x.numel() or not is_alike or is_transformed():
        return op.decompose(x, *args)
    return kernel(x, *args)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    x_gates: Tensor, h_gates: Tensor, cell: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(x_gates, x_bias) + _biased(h_gates, h_bias)
    admit, keep, candidate, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    x_gates: Tensor, h_gates: Tensor, hx: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    x, h = _biased(x_gates, x_bias).chunk(3, 1), _biased(h_gates, h_bias).chunk(3, 1)
    candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return candidate + (x[1] + h[1]).sigmoid() * (hx - candidate), candidate


# Torch calls these two for a lone cell on every device but the CPU.
KERNELS: dict[OpOverload, Kernel] = {
    aten._thnn_fused_lstm_cell.default: _lstm_cell,
    aten._thnn_fused_gru_cell.default: _gru_cell,
}
for _cell, _packet in (("lstm", aten.lstm), ("gru", aten.gru)):
    KERNELS[_packet.input] = functools.partial(_network, _packet.input, functools.partial(_padded, _cell))
    KERNELS[_packet.data] = functools.partial(_network, _packet.data, functools.partial(_packed, _cell))
