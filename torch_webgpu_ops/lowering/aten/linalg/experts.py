"""The products of a mixture of experts, over float or packed weights.

The groups' sizes stay on the GPU, since a read-back in each layer would stop the decoding loop.
The manifests extend the product's, so tiles are written and tuned once.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ....errors import NoVariantError
from ...emit import launch
from ...table import SHAPE_RULES, SYNONYMS, aten, lowers
from ...tape import ACTIVE


def _in_bindings(matrices: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yields as many matrices at a time as one binding holds, after the number of the first."""
    span = max(matrices.stride(0), matrices[0].numel()) * matrices.itemsize
    count = max(min(ACTIVE.get().graph.target.binding_limit // span - 1, 2**30 // span), 1)
    return ((first, matrices[first : first + count]) for first in range(0, matrices.shape[0], count))


def launch_groups(op: str, out: Tensor, a: Tensor, b: Tensor, ends: Tensor, /, **attrs: object) -> None:
    for first, matrices in _in_bindings(b) if out.numel() else ():
        launch(op, [a, matrices, ends], [out], attrs | {"first": first})


def _empty_product(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: object = None, out_dtype: object = None
) -> Tensor:
    """Torch's own rule has the demands of CUDA's kernel."""
    if a.dim() != 2 or b.dim() < 2 or offs is None or bias is not None or out_dtype not in (None, a.dtype):
        raise NoVariantError("the kernels take groups of rows, or of the summed axis")
    is_fitting = (a.shape[1], a.dtype, offs.dim(), offs.dtype) == (b.shape[-2], b.dtype, 1, torch.int32)
    if not is_fitting or b.shape[:-2] not in ((), offs.shape) or not b.numel():
        raise NoVariantError("the rows, the matrices and the offsets do not match")
    return a.new_empty(*(offs.shape if b.dim() == 2 else ()), a.shape[0], b.shape[-1])


@lowers(aten._grouped_mm.default)
def _grouped_product(out: Tensor, a: Tensor, b: Tensor, offs: Tensor, *_: object, **__: object) -> None:
    if b.dim() == 3:
        launch_groups("grouped_matmul", out, a, b, offs)
    elif out.numel():
        for first, matrices in _in_bindings(out):
            attrs = {"first": first, "count": matrices.shape[0]}
            launch("grouped_matmul_gradient", [a, b, offs], [matrices], attrs)


SHAPE_RULES[aten._grouped_mm.default] = _empty_product
# When traced, transformers calls this for other dtypes than bfloat16. Its own kernel reads the offsets back.
SYNONYMS["transformers::grouped_mm_fallback"] = aten._grouped_mm.default
