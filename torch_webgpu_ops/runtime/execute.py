"""One validated call: run its kernel, or let torch compute it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import NoAdapterError, NoVariantError
from ..gpu.context import current_gpu
from .fallback import permit_fallback
from .host import run_on_host_tensors, uploaded_layouts
from .planning import cached_plan
from .settings import current_settings


@dataclass(frozen=True)
class Request:
    """A valid call, in the terms of its op's manifest."""

    op: str
    tensors: Sequence[torch.Tensor | None]
    attrs: Mapping[str, Any]
    output_shapes: Sequence[Sequence[int]]


def execute(request: Request, reference: Callable[[], Sequence[torch.Tensor]]) -> Sequence[torch.Tensor]:
    settings = current_settings()
    manifest = settings.catalog.manifest(request.op)
    try:
        gpu = current_gpu()
        layouts = uploaded_layouts(manifest, request.tensors)
        plan = cached_plan(manifest, gpu.profile, layouts, request.attrs, settings.variant)
    except (NoAdapterError, NoVariantError) as refusal:
        if settings.variant is not None:
            raise NoVariantError(f"{request.op}: the forced variant does not apply: {refusal}") from None
        permit_fallback(request.op, str(refusal), settings)
        return [result.contiguous() for result in reference()]
    settings.record(request.op, plan.variant)
    return run_on_host_tensors(gpu, plan, request.tensors)
