"""`torch.ops.webgpu.*` on device tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from ..errors import BAD_VOCAB_SIZE
from ..ir.job import Job, Store
from ..runtime.custom_ops import OPS, Op, as_returned, as_tuple, for_each_op
from .emit import checked, kernel_arguments, operand
from .table import SHAPE_RULES, lowers
from .tape import ACTIVE, meta_tensor, view_of


def launch_op(
    name: str, outs: Sequence[torch.Tensor], *args: Any, job: Job | None = None, **kwargs: Any
) -> None:
    """Fills new, contiguous tensors with the op's results. `job` does the same, and may be fused."""
    request, jobs = OPS[name].request(*args, **kwargs), (job,) if job and job.numel else ()
    request.add_to(ACTIVE.get().graph, *kernel_arguments(request.tensors, outs, request.attrs), jobs)


def _lower_op(op: Op) -> None:
    overload = getattr(torch.ops.webgpu, op.name).default

    def shapes(*args: Any, **kwargs: Any) -> Any:
        return as_returned([meta_tensor(*output) for output in op.request(*args, **kwargs).outputs()])

    @lowers(overload)
    def lowering(out: Any, *args: Any, **kwargs: Any) -> None:
        target, job = ACTIVE.get().graph.target, None
        op.require_variant(target)
        if op.name == "ngram_hash_mapping":
            args = (*args[:2], checked(args[2], args[2] > 0, BAD_VOCAB_SIZE), *args[3:])
        elif op.name == "add" and out.dtype != torch.bool and target.variant is None:
            a, b = (operand(tensor, out.shape, out.dtype) for tensor in args)
            job = Job((Store.of(view_of(out), a + b),))
        launch_op(op.name, as_tuple(out), *args, job=job, **kwargs)

    SHAPE_RULES[overload] = shapes


for_each_op(_lower_op)
