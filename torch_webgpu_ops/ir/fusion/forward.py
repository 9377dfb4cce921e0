"""Lets a kernel that follows strides read the source of a copy, rather than the copy."""

from dataclasses import replace

from ...planner.catalog import builtin_manifest
from ...planner.functions import collapse
from ..job import Job
from ..step import Step, binding_limit, window_bytes
from ..view import View
from .composition import compose
from .flow import Flow

# Inputs of attention whose heads may each serve several query heads in a row.
_GROUPED_INPUTS, _HEAD_AXIS = ("key", "value"), 1


def forward_copies(flow: Flow) -> None:
    for place in reversed(list(flow.steps)):
        step = flow.steps[place]
        if step.job and step.job.is_copy and window_bytes(step.read_views) <= binding_limit(flow.profile):
            for at in flow.sole_consumers(place):
                if flow.steps[at].op in ("attention", "fused_matmul"):
                    flow.put(at, _reading_source(flow.steps[at], step.job.simplified()))


def _reading_source(step: Step, copy: Job) -> Step:
    inputs = list(step.inputs)
    for index, (view, tensor) in enumerate(zip(inputs, builtin_manifest(step.op).inputs, strict=False)):
        if view and tensor.strided and view.slot == copy.stores[0].view.slot:
            inputs[index] = _source_view(view, copy, tensor.name in _GROUPED_INPUTS) or view
    return replace(step, inputs=tuple(inputs))


def _source_view(read: View, copy: Job, may_group: bool) -> View | None:
    composition = compose(read, copy.stores[0].view)
    if composition is None:
        return None
    source = composition.of_writer(copy.loads[0].detail)
    shape, strides = [], []
    for axis in range(len(read.shape)):
        own = [index for index, part in enumerate(composition.parts) if part.axis == axis]
        merged = collapse([source.shape[i] for i in own], [[source.strides[i] for i in own]])
        sizes, steps = merged["shape"], merged["strides"][0]
        if steps[0] < 0 or (len(sizes) > 1 and not (may_group and axis == _HEAD_AXIS and steps[1:] == [0])):
            return None
        shape.append(sizes[0])
        strides.append(steps[0])
    view = source._replace(shape=tuple(shape), strides=tuple(strides))
    # A copy that makes an axis contiguous is worth its cost.
    return view if (view.steps[-1] == 1) >= (read.steps[-1] == 1) else None
