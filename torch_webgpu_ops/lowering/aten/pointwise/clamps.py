"""Clamps of integers to bounds that their dtype cannot hold. Some releases of torch wrap those around."""

import functools

import torch
from torch import Tensor

from ....errors import NoVariantError
from ....symbolic.numbers import as_number, traced
from ....torch_private import OpOverload
from ...emit import assign, operand
from ...probes import holds
from ...table import LOWERINGS, Lowering, aten
from .. import decomposed  # noqa: F401  # They lower the usual cases.
from . import elementwise  # noqa: F401  # They lower the usual cases.


@traced
def _clamped_on_cpu(op: OpOverload, dtype: torch.dtype, value: int, *bounds: float | None) -> int:
    try:
        return op(torch.tensor(value, dtype=dtype, device="cpu"), *bounds).item()
    except RuntimeError as refusal:
        raise NoVariantError(str(refusal)) from None


def _clamp(op: OpOverload, usual: Lowering, out: Tensor, x: Tensor, *bounds: float | None) -> None:
    """What the CPU makes of the dtype's two ends are the bounds that it uses."""
    numbers = list(map(as_number, bounds))
    is_integer = not out.is_floating_point() and out.dtype != torch.bool
    if not is_integer or all(number is None or holds(out.dtype, number) for number in numbers):
        return usual(out, x, *bounds)
    ends = torch.iinfo(out.dtype).min, torch.iinfo(out.dtype).max
    least, most = (operand(_clamped_on_cpu(op, out.dtype, end, *numbers), (), out.dtype) for end in ends)
    assign(out, operand(x, out.shape, out.dtype).at_least(least).at_most(most))


for _packet in (aten.clamp, aten.clamp_min, aten.clamp_max, aten.hardtanh):
    LOWERINGS[_packet.default] = functools.partial(_clamp, _packet.default, LOWERINGS[_packet.default])
