"""The public call that each side makes for a row, two ways: data resident, and CPU tensors in and out."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..contenders import Contender
from ..timing import median_seconds, queued_seconds
from .rows import OpRow, Tensors

_BUDGET = 0.15


class Unsupported(Exception):
    """A peer has no kernel for a row."""


@dataclass(frozen=True)
class Trial:
    """A call that has run once, and is ready to be timed."""

    result: torch.Tensor
    time: Callable[[], float]


def round_trip_trial(call: Callable[[], torch.Tensor]) -> Trial:
    return Trial(call(), functools.partial(median_seconds, call, _BUDGET))


class Torch:
    def __init__(self, contender: Contender) -> None:
        self._contender = contender

    def _op(self, row: OpRow) -> Callable[..., torch.Tensor]:
        return row.in_torch

    def resident(self, row: OpRow, tensors: Tensors) -> Trial:
        call = functools.partial(self._op(row), *(tensor.to(self._contender.device) for tensor in tensors))
        # Check a call that finds its plan cached, as timed ones do, and not in the first call's buffer.
        _first, second = call(), call()
        return Trial(second, functools.partial(queued_seconds, call, self._contender.module.synchronize))

    def round_trip(self, row: OpRow, tensors: Tensors) -> Trial:
        device = self._contender.device
        is_half_product = row.flops and tensors[0].dtype == torch.float16
        if device == "cpu" and is_half_product and not torch.ops.mkldnn._is_mkldnn_fp16_supported():
            raise Unsupported("this CPU would take minutes over a float16 product")
        return round_trip_trial(lambda: row.in_torch(*(tensor.to(device) for tensor in tensors)).cpu())


class Ours(Torch):
    def _op(self, row: OpRow) -> Callable[..., torch.Tensor]:
        op = functools.partial(getattr(torch.ops.webgpu, row.op), **row.kwargs)
        return op if row.onnx.outputs == 1 else lambda *tensors: op(*tensors)[0]

    def round_trip(self, row: OpRow, tensors: Tensors) -> Trial:
        return round_trip_trial(functools.partial(self._op(row), *tensors))
