"""The products of a mixture of experts, over float or packed weights. The GPU alone knows the groups."""

from collections.abc import Iterator
from typing import Any

import torch

from ....errors import NoVariantError
from ...emit import launch
from ...table import SHAPE_RULES, SYNONYMS, aten, lowers
from ...tape import ACTIVE


def _in_bindings(matrices: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
    """As many at a time as one binding holds, and the number of the first."""
    span = max(matrices.stride(0), matrices[0].numel()) * matrices.itemsize
    count = max(min(ACTIVE.get().graph.target.binding_limit // span - 1, 2**30 // span), 1)
    return ((first, matrices[first : first + count]) for first in range(0, matrices.shape[0], count))


def launch_groups(
    op: str, out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, ends: Any, **attrs: Any
) -> None:
    for first, matrices in _in_bindings(b) if out.numel() else ():
        launch(op, [a, matrices, ends], [out], attrs | {"first": first})


def _empty_product(
    a: torch.Tensor, b: torch.Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """Torch's own rule has the demands of CUDA's kernel."""
    if a.dim() != 2 or b.dim() < 2 or offs is None or bias is not None or out_dtype not in (None, a.dtype):
        raise NoVariantError("the kernels take groups of rows, or of the summed axis")
    is_fitting = (a.shape[1], a.dtype, offs.dim(), offs.dtype) == (b.shape[-2], b.dtype, 1, torch.int32)
    if not is_fitting or b.shape[:-2] not in ((), offs.shape) or not b.numel():
        raise NoVariantError("the rows, the matrices and the offsets do not match")
    return a.new_empty(*(offs.shape if b.dim() == 2 else ()), a.shape[0], b.shape[-1])


@lowers(aten._grouped_mm.default)
def _grouped_product(
    out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, offs: Any, *_: Any, **__: Any
) -> None:
    if b.dim() == 3:
        launch_groups("grouped_matmul", out, a, b, offs)
    elif out.numel():
        for first, matrices in _in_bindings(out):
            attrs = {"first": first, "count": matrices.shape[0]}
            launch("grouped_matmul_gradient", [a, b, offs], [matrices], attrs)


SHAPE_RULES[aten._grouped_mm.default] = _empty_product
# When traced, transformers calls this for other dtypes than bfloat16. Its own kernel reads the offsets back.
SYNONYMS["transformers::grouped_mm_fallback"] = aten._grouped_mm.default
