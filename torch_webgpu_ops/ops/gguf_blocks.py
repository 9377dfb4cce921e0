"""GGUF's block formats. The manifest lists those with kernels, and the gguf package decodes on the CPU."""

import json
from typing import NamedTuple

import numpy as np
import torch

from ..planner.manifest.model import BUILTIN_FOLDER


class Format(NamedTuple):
    name: str
    weights: int  # The weights in one block.
    nbytes: int

    def width(self, packed: torch.Tensor) -> int:
        return packed.shape[-1] // self.nbytes * self.weights

    def expand(self, packed: torch.Tensor) -> torch.Tensor:
        """Decodes rows on the CPU into float32."""
        import gguf  # Most programs never need it, and it is slow to import.

        if not packed.numel():
            return packed.new_empty((len(packed), self.width(packed)), dtype=torch.float32)
        with np.errstate(all="ignore"):
            kind = gguf.GGMLQuantizationType[self.name.upper()]
            return torch.from_numpy(gguf.dequantize(packed.contiguous().numpy(), kind))


_LISTED = json.loads((BUILTIN_FOLDER / "quantized_matmul.json").read_bytes())["derive"]["formats"]
FORMATS = {name: Format(name, block["weights"], block["bytes"]) for name, block in _LISTED.items()}
