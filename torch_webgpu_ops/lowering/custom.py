"""`torch.ops.webgpu.*` on device tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from ..errors import BAD_VOCAB_SIZE, NoVariantError
from ..ir.job import Job
from ..ir.step import binding_limit
from ..ops.registry import OPS, Op, for_each_op
from ..planner.document import unknown
from ..runtime.request import Request, first_piece, run_in_pieces
from .emit import assign, launch, operand, store
from .table import lowers
from .tape import ACTIVE, view_of


def launch_op(
    name: str, outs: Sequence[torch.Tensor], *args: Any, job: Job | None = None, **kwargs: Any
) -> None:
    """Fills new, contiguous tensors with the op's results."""
    tape, request = ACTIVE.get(), OPS[name].request(*args, **kwargs)
    room = binding_limit(tape.profile), tape.settings.catalog.manifest(name).least_itemsize

    def run(piece: Request) -> list[torch.Tensor]:
        results = piece.empty_outputs()
        launch(name, piece.tensors, results, piece.attrs)
        return results

    if first_piece(request, *room) is request:
        return launch(name, request.tensors, outs, request.attrs, job)
    for out, result in zip(outs, run_in_pieces(request, run, *room), strict=True):
        out.copy_(result)


def _checked_sizes(sizes: torch.Tensor) -> torch.Tensor:
    """The host cannot look at them, so a kernel does."""
    checked, size = torch.empty_like(sizes), operand(sizes, sizes.shape, sizes.dtype)
    assign(checked, size.checked(size > 0, BAD_VOCAB_SIZE))
    return checked


def _lower_op(op: Op) -> None:
    @lowers(getattr(torch.ops.webgpu, op.name).default)
    def lowering(out: Any, *args: Any, **kwargs: Any) -> None:
        settings, job = ACTIVE.get().settings, None
        ids = [variant.id for variant in settings.catalog.manifest(op.name).variants]
        if settings.variant not in (None, *ids):
            raise NoVariantError(unknown("variant", str(settings.variant), ids))
        if op.name == "ngram_hash_mapping":
            args = (*args[:2], _checked_sizes(args[2]), *args[3:])
        elif op.name == "add" and out.dtype != torch.bool and settings.variant is None:
            a, b = (operand(tensor, out.shape, out.dtype) for tensor in args)
            job = Job((store(view_of(out), a + b),))
        launch_op(op.name, out if isinstance(out, tuple) else [out], *args, job=job, **kwargs)


for_each_op(_lower_op)
