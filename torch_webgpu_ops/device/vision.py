"""The kernels of torchvision's ops, which are registered once it has been imported."""

from types import NotImplementedType

import torch
from torch import Tensor

from ..lowering.stand_ins import FLOATS
from ..lowering.table import lowers
from ..lowering.vision import BY_NAME
from ..lowering.vision.suppression import survivors
from .counted import or_on_cpu
from .dispatch import lowered
from .registration import implement


def _suppress(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor | NotImplementedType:
    """It reads back one count."""
    if (
        boxes.shape[1:] != (4,)
        or scores.shape != boxes.shape[:1]
        or boxes.dtype not in FLOATS
        or scores.dtype not in FLOATS
    ):
        return NotImplemented
    # The CPU compares in float64, so the threshold must not be rounded up.
    bound = torch.tensor(threshold, dtype=torch.float32, device="cpu")
    bound = bound.nextafter(bound - 1) if bound.item() > threshold else bound
    order = scores.argsort(stable=True, descending=True)
    return order[survivors(boxes[order].float(), bound.item())]


def register() -> None:
    ops = torch.ops.torchvision
    if hasattr(ops, "nms"):  # It has none if its library does not fit this torch.
        implement(ops.nms.default, or_on_cpu(ops.nms.default, _suppress))
        for name, lowering in BY_NAME.items():
            lowers(op := getattr(ops, name).default)(lowering)
            implement(op, lowered(op))
