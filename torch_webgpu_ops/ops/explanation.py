"""Why a call gets the variant that it gets."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from ..errors import InvalidArgumentError, NoAdapterError, NoVariantError
from ..ir.graph import Graph
from ..ir.step import Step
from ..ir.target import Target
from ..planner.fitting import tuned
from ..planner.plan import Verdict
from ..runtime.context import current_context
from ..runtime.custom_ops import OPS, Request, public_names
from ..runtime.tensors import view_in
from ..torch_private import OpOverload, OpOverloadPacket
from .registry import name_of


@dataclass(frozen=True, repr=False)
class Explanation:
    op: str
    variant: str | None  # It is None if the call would fall back.
    reason: str | None  # The reason for a fallback.
    verdicts: tuple[Verdict, ...]
    shaders: tuple[str, ...]  # The WGSL of each pass.
    tuned: Mapping[str, object] = field(
        default_factory=dict
    )  # The tunables that `torch-webgpu tune` has set.

    def __repr__(self) -> str:
        headline = self.variant or "falls back to torch" + ("" if self.verdicts else f": {self.reason}")
        width = max((len(verdict.variant) for verdict in self.verdicts), default=0)
        rows = [f"  {v.variant:<{width}}  {v.outcome:<9}  {v.reason}" for v in self.verdicts]
        rows += [f"  tuned for this adapter: {name} = {value}" for name, value in self.tuned.items()]
        return "\n".join([f"{self.op}: {headline}", *rows])


def first_kernel(request: Request, target: Target) -> Step:
    """The kernel's step in the graph that the call would make."""
    tensors = [None if tensor is None else tensor.resolve_conj().resolve_neg() for tensor in request.tensors]
    results = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in request.outputs()]
    count = len(tensors) + len(results)
    on_device = {slot for slot, t in enumerate(tensors) if t is not None and t.device.type == "webgpu"}
    graph = Graph(target, count, on_host=set(range(count)) - on_device)
    inputs = [None if tensor is None else view_in(tensor, slot) for slot, tensor in enumerate(tensors)]
    outputs = [view_in(tensor, slot) for slot, tensor in enumerate(results, len(tensors))]
    target.require_variant(request.op)
    request.add_to(graph, inputs, outputs, request.attrs)
    return next(step for step in graph.steps if step.op == request.op)


def explain(op: OpOverloadPacket | OpOverload | str, /, *args: object, **kwargs: object) -> Explanation:
    """Say which variant `op(*args, **kwargs)` would run, and why the others lose. Runs nothing."""
    name = name_of(op)
    if name not in OPS:
        names = ", ".join(public_names())
        raise InvalidArgumentError(f"explain: op is {op!r}; expected one of torch.ops.webgpu.{{{names}}}")
    request, verdicts = OPS[name].request(*args, **kwargs), tuple[Verdict, ...]()
    try:
        target = current_context().target()
        step = first_kernel(request, target)
        verdicts = target.verdicts(step)
        plan = target.plan(step).plan
    except (NoAdapterError, NoVariantError) as refusal:
        return Explanation(name, None, str(refusal), verdicts, ())
    shaders = tuple(item.shader.module.wgsl() for item in plan.launches)
    tunables = dict(tuned(target.manifest(step.op), target.profile))
    return Explanation(name, plan.variant, None, verdicts, shaders, tunables)
