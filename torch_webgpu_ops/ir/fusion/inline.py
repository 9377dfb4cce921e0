"""Computes a result where it is read, rather than store it.

This makes one kernel of a chain of elementwise ops, and of the reductions along one row in it.
"""

import math
from dataclasses import replace

from ...planner.layout import FLOAT8S, dense_strides
from ..job import Job
from ..node import Node
from ..step import Step
from ..view import View
from .composition import compose
from .flow import Flow

_CHEAP_NODES = 12  # So few operations cost less than a trip through memory, even when repeated.
_DEAR_OPS = ("reduce", "sin", "cos", "power", "scramble")


def inline_into_elementwise(flow: Flow) -> None:
    inline_producers(flow, into_reductions=False)


def inline_producers(flow: Flow, into_reductions: bool = True) -> None:
    # It goes backwards, so that the branches of a diamond have met when their common source comes up.
    for place in reversed(list(flow.steps)):
        step, consumers = flow.steps[place], flow.sole_consumers(place)
        if not consumers or not step.job or step.job.stores[0].scatter:
            continue
        if len(consumers) > 1 and not _is_cheap(step.job):
            continue
        if not into_reductions and any(job.row_axes for at in consumers for job in flow.steps[at].jobs):
            continue
        producer = step.job.simplified()
        fused = {at: _absorb(flow.steps[at], producer, step.sources) for at in consumers}
        if all(consumer and flow.fits(consumer) for consumer in fused.values()):
            flow.remove(place)
            for at, consumer in fused.items():
                assert consumer is not None
                flow.put(at, consumer)


def _is_cheap(job: Job) -> bool:
    is_short = len(job.nodes) <= _CHEAP_NODES and len(job.loads) <= 1
    return is_short and not any(node.op in _DEAR_OPS or node.has_loop for node in job.nodes)


def _absorb(consumer: Step, producer: Job, sources: tuple[str, ...]) -> Step | None:
    job, slot = consumer.job, producer.stores[0].view.slot
    if job is None or not _read_of(job, slot):
        return None
    inline = _inline_rows if producer.row_axes else _inline_elements
    while job and (read := _read_of(job, slot)):
        job = inline(job, read, producer)
    return Step.generated([job], sources + consumer.sources) if job else None


def _read_of(job: Job, slot: int) -> View | None:
    return next((node.detail for node in job.loads if node.detail.slot == slot), None)


def _substitute(job: Job, read: View, producer: Job) -> Job:
    """Both jobs have one shape. The value is rounded as storing it would, so fusion changes no result."""
    value = producer.rewrite(_decided).stores[0].value.cast(read.dtype)
    return job.rewrite(lambda node: value if node.op == "load" and node.detail == read else node)


def _decided(node: Node) -> Node:
    """Settles a choice by position for a reader that stays put, as that of a real part does."""
    if node.op == "select" and node.args[0].op == "less":
        place, bound = node.args[0].args
        if (place.op, bound.op) == ("position", "constant"):
            numbers = place.detail.offset, bound.detail, *place.detail.strides
            if all(type(number) is int for number in numbers) and not any(place.detail.strides):
                return node.args[1 if place.detail.offset < bound.detail else 2]
    return node


def _inline_elements(job: Job, read: View, producer: Job) -> Job | None:
    composition = compose(read, producer.stores[0].view)
    if (
        read.dtype in FLOAT8S
        or composition is None
        or (job.numel > producer.numel and len(producer.nodes) > 2 * _CHEAP_NODES)
    ):
        return None
    row_axes = sum(part.axis >= job.outer_axes for part in composition.parts)
    refined = replace(job.map_views(composition.of_reader), row_axes=row_axes)
    return _substitute(refined, composition.of_reader(read), producer.map_views(composition.of_writer))


def _inline_rows(job: Job, read: View, producer: Job) -> Job | None:
    """The consumer must take each of the producer's rows once, and whole."""
    length, written = producer.row_length, producer.stores[0].view
    if length < 2 or any(store.scatter for store in job.stores):
        return None
    spread = read
    if producer.is_per_row(written):
        axes = zip(read.shape, read.steps, strict=True)
        if not job.row_axes and all(step or size == 1 for size, step in axes):
            job = replace(job.map_views(lambda view: _repeated(view, length)), row_axes=1)
            read = _repeated(read, length)
        written, spread = _spread(written, length), _spread(read, length)
    composition = compose(spread, written)
    if composition is None or not spread.is_block or spread.numel != written.numel:
        return None
    along = {index: part.along for index, part in enumerate(composition.parts) if part.along is not None}
    row = [index for index in along if along[index] >= producer.outer_axes]
    if job.row_axes and row != [index for index in along if composition.parts[index].axis >= job.outer_axes]:
        return None
    order = [index for index in range(len(composition.parts)) if index not in row] + row
    refined = replace(job.map_views(composition.of_reader).permute(order), row_axes=len(row))
    inner = producer.map_views(composition.of_writer).permute(order)
    return _substitute(refined, composition.of_reader(read).permute(order), inner)


def _repeated(view: View, length: int) -> View:
    return view._replace(shape=(*view.shape, length), strides=(*view.strides, 0))


def _spread(view: View, length: int) -> View:
    """A view of one value a row, as if the value had been stored once for each element of the row."""
    still = [size if step == 0 else 1 for size, step in zip(view.shape, view.steps, strict=True)]
    if math.prod(still) != length:
        return view._replace(reach=1)  # Such a view composes with nothing.
    strides = tuple(step * length or gap for step, gap in zip(view.steps, dense_strides(still), strict=True))
    return view._replace(strides=strides, offset=view.offset * length)
