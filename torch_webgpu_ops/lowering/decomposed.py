"""Ops that torch's own decompositions write in terms of lowered ones. Fusion joins the parts again."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves

from .table import aten, lowers, overloads

_NAMES = """
    celu elu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid_forward mish softplus
    softshrink threshold _prelu_kernel

    isinf isneginf isposinf lerp logaddexp logit nan_to_num sgn xlogy

    diag_embed eye roll stack unfold_copy

    aminmax count_nonzero linalg_vector_norm logsumexp mse_loss nansum native_group_norm nll_loss_forward
    nll_loss2d_forward

    elu_backward gelu_backward hardtanh_backward leaky_relu_backward mse_loss_backward
    native_layer_norm_backward nll_loss_backward select_backward sigmoid_backward silu_backward
    slice_backward tanh_backward threshold_backward _log_softmax_backward_data _softmax_backward_data
"""


def _through(decomposition: Callable[..., Any], out: Any, *args: Any, **kwargs: Any) -> None:
    for target, result in zip(tree_leaves(out), tree_leaves(decomposition(*args, **kwargs)), strict=True):
        if isinstance(target, torch.Tensor):
            target.copy_(result)


for _name in _NAMES.split():
    for _op in overloads(getattr(aten, _name)):
        if _op in decomposition_table:
            lowers(_op)(functools.partial(_through, decomposition_table[_op]))


@lowers(aten.norm)
def _norm(out: torch.Tensor, x: torch.Tensor, order: Any = 2, dim: Any = (), *_: Any, **options: Any) -> None:
    norm = torch.linalg.vector_norm(x, 2 if order is None else order, dim or None, dtype=out.dtype)
    out.copy_(norm.view(out.shape))
