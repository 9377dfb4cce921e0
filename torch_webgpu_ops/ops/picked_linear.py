"""A private op: each row times the weight of the expert that it picks, in floats or in blocks.

The row of a pick that names no expert is left as it is.
"""

import torch
from torch import Tensor

from ..lowering.aten.linalg.experts import launch_groups
from ..lowering.stand_ins import define_whole
from ..lowering.table import lowers
from .quantized_matmul import reference


def _empty_rows(a: Tensor, weights: Tensor, picks: Tensor, format: str | None) -> Tensor:
    return a.new_empty(a.shape[0], weights.shape[1])


def _on_cpu(a: Tensor, weights: Tensor, picks: Tensor, format: str | None) -> Tensor:
    pairs = zip(a.split(1), weights[picks.clamp(0, len(weights) - 1)], strict=True)
    return torch.cat([reference(row, it, format, None, True) if format else row @ it.T for row, it in pairs])


_SIGNATURE = "(Tensor a, Tensor weights, Tensor picks, str? format) -> Tensor"
picked_linear = define_whole("picked_linear", _SIGNATURE, _empty_rows, _on_cpu)


@lowers(picked_linear)
def _lower(out: Tensor, a: Tensor, weights: Tensor, picks: Tensor, format: str | None = None) -> None:
    if format is None:
        launch_groups("grouped_matmul", out, a, weights.mT, picks, picks=True)
    else:
        launch_groups("grouped_quantized_matmul", out, a, weights, picks, format=format, picks=True)
