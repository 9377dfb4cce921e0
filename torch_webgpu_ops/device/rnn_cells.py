"""The fused cells that `nn.LSTM` and `nn.GRU` call on every device but the CPU."""

from typing import Any

import torch

from ..lowering.table import aten


def _biased(gates: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    from_input: Any, from_hidden: Any, cell: Any, input_bias: Any = None, hidden_bias: Any = None
) -> Any:
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, keep, candidate, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    from_input: Any, from_hidden: Any, hidden: Any, input_bias: Any = None, hidden_bias: Any = None
) -> Any:
    x, h = _biased(from_input, input_bias).chunk(3, 1), _biased(from_hidden, hidden_bias).chunk(3, 1)
    candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return candidate + (x[1] + h[1]).sigmoid() * (hidden - candidate), candidate


KERNELS: dict[Any, Any] = {
    aten._thnn_fused_lstm_cell.default: _lstm_cell,
    aten._thnn_fused_gru_cell.default: _gru_cell,
}
