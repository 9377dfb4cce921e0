"""Lets a kernel that follows strides read the source of a copy, rather than the copy."""

from dataclasses import replace

from ...planner.templates.functions import collapse
from ..job import Job
from ..step import Step, window_bytes
from ..view import View
from .composition import compose
from .flow import Flow


def forward_copies(flow: Flow) -> None:
    for place in reversed(list(flow.steps)):
        step = flow.steps[place]
        if step.job and step.job.is_copy and window_bytes(step.read_views) <= flow.target.binding_limit:
            for at in flow.sole_consumers(place):
                if flow.steps[at].outputs:
                    kernel = _reading_source(flow, flow.steps[at], step.job.simplified())
                    flow.put(at, kernel if flow.fits(kernel) else flow.steps[at])


def _reading_source(flow: Flow, step: Step, copy: Job) -> Step:
    inputs = list(step.inputs)
    for index, (view, tensor) in enumerate(zip(inputs, flow.target.tensors(step), strict=False)):
        if view and tensor and tensor.strided and view.slot == copy.stores[0].view.slot:
            inputs[index] = _source_view(view, copy, tensor.grouped_axis) or view
    return replace(step, inputs=tuple(inputs))


def _source_view(read: View, copy: Job, grouped_axis: int | None) -> View | None:
    composition = compose(read, copy.stores[0].view)
    if composition is None:
        return None
    source = composition.of_writer(copy.loads[0].detail)
    shape, strides = [], []
    for axis in range(len(read.shape)):
        parts = [index for index, part in enumerate(composition.parts) if part.axis == axis]
        merged = collapse([source.shape[i] for i in parts], [[source.strides[i] for i in parts]])
        sizes, steps = merged["shape"], merged["strides"][0]
        if steps[0] < 0 or (len(sizes) > 1 and not (axis == grouped_axis and steps[1:] == [0])):
            return None
        shape.append(sizes[0])
        strides.append(steps[0])
    view = source._replace(shape=tuple(shape), strides=tuple(strides))
    # A copy that makes an axis contiguous is worth its cost.
    return view if (view.steps[-1] == 1) >= (read.steps[-1] == 1) else None
