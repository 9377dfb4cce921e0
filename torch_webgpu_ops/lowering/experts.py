"""The products of a mixture of experts, over float or packed weights. The GPU alone knows the groups."""

from typing import Any

import torch

from ..errors import NoVariantError
from .emit import launch
from .table import SHAPE_RULES, SYNONYMS, aten, lowers
from .tape import ACTIVE


def launch_groups(
    op: str, out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, ends: Any, **attrs: Any
) -> None:
    """As many matrices at a time as one binding holds."""
    if not out.numel():
        return
    span = max(b.stride(0), b[0].numel()) * b.itemsize
    count = max(min(ACTIVE.get().graph.target.binding_limit // span - 1, 2**30 // span), 1)
    for first in range(0, b.shape[0], count):
        launch(op, [a, b[first : first + count], ends], [out], attrs | {"first": first})


def _empty_rows(
    a: torch.Tensor, b: torch.Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """Torch's own rule has the demands of CUDA's kernel."""
    if (a.dim(), b.dim()) != (2, 3) or offs is None or bias is not None or out_dtype not in (None, a.dtype):
        raise NoVariantError("the kernels take groups of rows, each with a matrix")
    if (a.shape[1], a.dtype, offs.shape, offs.dtype) != (
        b.shape[1],
        b.dtype,
        b.shape[:1],
        torch.int32,
    ) or not b.numel():
        raise NoVariantError("the rows, the matrices and the offsets do not match")
    return a.new_empty(a.shape[0], b.shape[2])


@lowers(aten._grouped_mm.default)
def _grouped_product(
    out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, offs: Any, *_: Any, **__: Any
) -> None:
    launch_groups("grouped_matmul", out, a, b, offs)


SHAPE_RULES[aten._grouped_mm.default] = _empty_rows
# When traced, transformers calls this for other dtypes than bfloat16. Its own kernel reads the offsets back.
SYNONYMS["transformers::grouped_mm_fallback"] = aten._grouped_mm.default
