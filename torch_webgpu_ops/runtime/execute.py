"""One validated call on CPU tensors: run its kernel, or let torch compute it."""

from collections.abc import Callable, Sequence

import torch

from ..errors import NoAdapterError, NoVariantError
from ..gpu.context import current_gpu
from ..ir.step import binding_limit
from .fallback import permit_fallback, refuse_if_forced
from .host import run_on_host_tensors, uploaded_layouts
from .planning import cached_plan
from .request import Request, run_in_pieces
from .settings import TracedCall, current_settings


def execute(
    request: Request, reference: Callable[[], Sequence[torch.Tensor]] | None
) -> Sequence[torch.Tensor]:
    settings = current_settings()
    manifest = settings.catalog.manifest(request.op)

    def run(piece: Request) -> Sequence[torch.Tensor]:
        layouts = uploaded_layouts(manifest, piece.tensors)
        plan = cached_plan(manifest, gpu.profile, layouts, piece.attrs, settings.variant)
        with settings.record(TracedCall(request.op, plan.variant)):
            return run_on_host_tensors(gpu, plan, piece.tensors)

    try:
        gpu = current_gpu()
        return run_in_pieces(request, run, binding_limit(gpu.profile), manifest.least_itemsize)
    except (NoAdapterError, NoVariantError) as refusal:
        reason = str(refusal)
    refuse_if_forced(request.op, reason, settings)
    if reference is None:
        raise NoVariantError(f"{request.op}: no kernel takes this call, and torch has no such op: {reason}")
    permit_fallback(request.op, reason, settings)
    return reference()
