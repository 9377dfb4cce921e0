"""Cuts a job whose tensors are larger than one binding."""

from collections.abc import Iterator
from dataclasses import replace

from .job import Job
from .node import constant, load
from .step import bound_buffers, window_bytes
from .view import View, window


def pieces(job: Job, limit: int) -> Iterator[Job]:
    """Halves the job until each of its tensors fits one binding. If it cannot, the planner refuses."""
    views = max(bound_buffers([job]).values(), key=window_bytes)
    view = max(views, key=lambda view: view.extent[1] - view.extent[0])
    spans = [
        (size - 1) * abs(stride)
        for size, stride in zip(view.shape[: job.outer_axes], view.strides, strict=False)
    ]
    widest = max((view.reach, *spans))
    # A cut must matter to the window, or halving would go on to single elements.
    if window_bytes(views) <= limit or widest * 64 < window(views).numel:
        yield job
        return
    if widest == view.reach:
        half = view.reach // 2 + 1
        halves = [_within_reach(job, view, 0, half), _within_reach(job, view, half, view.reach + 1)]
    else:
        axis = spans.index(widest)
        size = job.shape[axis]
        half = size // 8 * 4 or size // 2  # Keeps groups of four whole.
        halves = [
            job.map_views(lambda v: v.narrow(axis, 0, half)),
            job.map_views(lambda v: v.narrow(axis, half, size - half)),
        ]
    for piece in halves:
        yield from pieces(piece, limit)


def _within_reach(job: Job, view: View, first: int, end: int) -> Job:
    """The part of a gather or scatter whose indices move the view by `first` up to `end`."""
    (target,) = job.stores
    near = view._replace(offset=view.offset + first, reach=end - first - 1)
    moved, is_valid = target.scatter or (constant(0, "u32"), constant(1, "u32"))
    if target.view == view:
        return Job(
            (replace(target, view=near, scatter=(moved - first, is_valid & (moved - first < end - first))),)
        )
    (gather,) = (node for node in job.loads if node.detail == view)
    index = gather.args[0] - first
    is_near = index < end - first
    value = load(near, is_near.choose(index, 0))
    (stored,) = job.rewrite(lambda node: value if node is gather else node).stores
    return Job((replace(stored, scatter=(moved, is_valid & is_near)),))
