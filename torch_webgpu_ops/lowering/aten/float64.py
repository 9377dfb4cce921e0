"""The ops that take float64, which programs use for rotary tables, windows and timesteps.

Their kernels compute on the bits, so such a table makes no round trip, and fuses with what narrows it.
"""

import functools

import torch
from torch import Tensor

from ...errors import NoVariantError
from ..table import IN_FLOAT64, LOWERINGS, aten, lowers, overloads
from .pointwise.random import KEYED
from .reduce.scans import scan

# Their lowerings hold no constant and no step in float32.
_EXACT = """
    copy clone _to_copy lift_fresh_copy fill full full_like new_full scalar_tensor zero zeros zeros_like
    new_zeros ones ones_like new_ones eye arange linspace logspace cat stack flip roll repeat constant_pad_nd
    tril triu slice_scatter select_scatter diagonal_scatter slice_backward select_backward diag_embed
    embedding index_select gather index _unsafe_index take index_put _index_put_impl scatter index_copy

    add sub rsub mul div neg abs reciprocal addcmul addcdiv lerp sign sgn floor ceil trunc round frac
    exp exp2 log log2 log10 pow sqrt rsqrt sin cos tan sigmoid hypot
    eq ne lt le gt ge isnan isinf isposinf isneginf logical_not logical_and logical_or
    where masked_fill nan_to_num clamp clamp_min clamp_max maximum minimum relu complex polar _conj_physical

    sum mean prod amax amin max min argmax argmin any all count_nonzero var std cumprod linalg_vector_norm
"""
_MOST_TERMS = 1 << 24  # The CPU multiplies larger matrices sooner, even with the round trip.
lowers_float64 = functools.partial(lowers, table=IN_FLOAT64)

for _packet in (getattr(aten, name + end, None) for name in _EXACT.split() for end in ("", "_")):
    IN_FLOAT64.update(
        {op: LOWERINGS[op] for op in (overloads(_packet) if _packet else ()) if op in LOWERINGS}
    )
for _op in (KEYED[aten.uniform_.default], KEYED[aten.normal_.default]):
    IN_FLOAT64[_op] = LOWERINGS[_op]


@lowers_float64(aten.mm.default, aten.bmm.default, aten.mv, aten.dot)
def _product(out: Tensor, a: Tensor, b: Tensor) -> None:
    if a.dtype != b.dtype or out.numel() * a.shape[-1] > _MOST_TERMS:
        raise NoVariantError("no kernel multiplies large matrices in float64")
    out.copy_((a * b if b.dim() == 1 else a.unsqueeze(-2) * b.mT.unsqueeze(-3)).sum(-1))


@lowers_float64(aten.cumsum)
def _cumsum(out: Tensor, x: Tensor, dim: int, **_: object) -> None:
    scan([out], [x.to(out.dtype)], dim, lambda earlier, later: [earlier[0] + later[0]])


def _softmax(takes_log: bool, out: Tensor, x: Tensor, dim: int, half_to_float: bool) -> None:
    """Its steps stay apart, since an exponential in float64 is a loop, which a row's loop must not hold."""
    if out.numel():
        shifted = x - x.amax(dim, keepdim=True)
        total = (weights := torch.exp(shifted)).sum(dim, keepdim=True)
        out.copy_(shifted - total.log() if takes_log else weights / total)


lowers_float64(aten._softmax)(functools.partial(_softmax, False))
lowers_float64(aten._log_softmax)(functools.partial(_softmax, True))
