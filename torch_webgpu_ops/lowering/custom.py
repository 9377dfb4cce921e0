"""`torch.ops.webgpu.*` on device tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from ..ir.job import Job, Store
from ..ir.node import apply
from ..runtime.custom_ops import OPS, Op, as_returned, as_tuple, for_each_op, public_names
from .emit import kernel_arguments, operand
from .table import SHAPE_RULES, Results, Tensors, lowers
from .tape import ACTIVE, meta_tensor, view_of


def launch_op(name: str, outs: Tensors, *args: object, job: Job | None = None, **kwargs: object) -> None:
    """Fills new, contiguous tensors with the op's results. `job` does the same, and may be fused."""
    request, jobs = OPS[name].request(*args, **kwargs), (job,) if job and job.numel else ()
    request.add_to(ACTIVE.get().graph, *kernel_arguments(request.tensors, outs, request.attrs), jobs)


def _lower_op(op: Op) -> None:
    overload = getattr(torch.ops.webgpu, op.name).default

    def shapes(*args: object, **kwargs: object) -> Results:
        return as_returned([meta_tensor(*output) for output in op.request(*args, **kwargs).outputs()])

    @lowers(overload)
    def lowering(out: Any, *args: Any, **kwargs: Any) -> None:
        target, job = ACTIVE.get().graph.target, None
        op.require_variant(target)
        inputs: Sequence[Any] = op.checked_on_device(*args) if op.checked_on_device else args
        manifest = target.manifest(op.name) if op.name in public_names() else None
        if manifest and manifest.fuses_as and target.variant is None and out.dtype != torch.bool:
            operands = (operand(tensor, out.shape, out.dtype) for tensor in inputs)
            job = Job((Store.of(view_of(out), apply(manifest.fuses_as, *operands)),))
        launch_op(op.name, as_tuple(out), *inputs, job=job, **kwargs)

    SHAPE_RULES[overload] = shapes


for_each_op(_lower_op)
