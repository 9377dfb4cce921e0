"""A private op that gives the weights in rows of GGUF's blocks. After a gather of rows, it is a lookup."""

import torch

from ..ir.splitting import Cut
from ..lowering.emit import launch
from ..lowering.table import PRIVATE, SHAPE_RULES, lowers
from .gguf_blocks import FORMATS


def _empty_rows(blocks: torch.Tensor, format: str, dtype: torch.dtype) -> torch.Tensor:
    return blocks.new_empty((blocks.shape[0], FORMATS[format].width(blocks)), dtype=dtype)


PRIVATE.define("expand_blocks(Tensor blocks, str format, ScalarType dtype) -> Tensor")
PRIVATE.impl("expand_blocks", lambda blocks, format, dtype: FORMATS[format].expand(blocks).to(dtype), "CPU")
torch.library.register_fake("webgpu_private::expand_blocks", _empty_rows, lib=PRIVATE)
expand_blocks = torch.ops.webgpu_private.expand_blocks.default
SHAPE_RULES[expand_blocks] = _empty_rows


@lowers(expand_blocks)
def _lower(out: torch.Tensor, blocks: torch.Tensor, format: str, dtype: torch.dtype) -> None:
    launch("expand_blocks", [blocks], [out], {"format": format}, [Cut([0], [0])])
