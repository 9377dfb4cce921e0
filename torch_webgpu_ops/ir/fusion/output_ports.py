"""Lets a kernel do the elementwise work on its result, such as an activation, as it stores it."""

from dataclasses import replace

from ...planner.layout import dense_strides
from ..job import Job
from ..node import Half, Node, kind_of
from ..view import NO_SLOT, View
from .flow import Flow


def fill_output_ports(flow: Flow) -> None:
    for place in reversed(list(flow.steps)):
        kernel, consumers = flow.steps[place], flow.sole_consumers(place)
        if len(kernel.outputs) != 1 or len(consumers) != 1 or not (consumer := flow.steps[consumers[0]]).job:
            continue
        declared, (result,) = flow.target.tensors(kernel)[-1], kernel.outputs
        if declared and declared.port and (filling := _filling(result, consumer.job)):
            if filling.pair_gap and not flow.offer(kernel, declared.name).takes_pairs:
                continue
            joined = replace(
                kernel,
                outputs=(result._replace(slot=NO_SLOT),),
                ports={**kernel.ports, len(kernel.inputs): filling},
                sources=kernel.sources + consumer.sources,
            )
            if flow.fits(joined):
                flow.remove(place)
                flow.put(consumers[0], joined)


def _filling(result: View, job: Job) -> Job | None:
    """The job must write in the order in which the result lies, and take each element or each pair once."""
    if not job.fits_a_port or job.row_axes or not result.is_block or result.offset:
        return None
    job = job.simplified()
    whole = result._replace(shape=job.shape, strides=dense_strides(job.shape))
    reads = [node for node in job.loads if node.detail.slot == result.slot]
    if not reads or whole.numel != result.numel:
        return None
    halves = {node: _half(node.detail, whole) for node in reads if not node.detail.same_elements(whole)}
    if halves:
        gaps = {half and half.gap for half in halves.values()}
        if (
            len(gaps) > 1
            or not (gap := gaps.pop())
            or not result.layout.is_dense
            or result.shape[-1] % (2 * gap)
        ):
            return None

    def stored(node: Node) -> Node:
        return Node("stored_value", kind_of(result.dtype), detail=halves.get(node)).stored_as(result.dtype)

    return job.rewrite(lambda node: stored(node) if node in reads else node)


def _half(read: View, whole: View) -> Half | None:
    """Tells which of two it reads, if it stays put on an axis of two, as a rotary embedding does."""
    for axis, (size, gap) in enumerate(zip(whole.shape, whole.strides, strict=True)):
        if type(size) is type(gap) is int and size == 2:
            lower = whole._replace(strides=(*whole.strides[:axis], 0, *whole.strides[axis + 1 :]))
            for is_upper in (False, True):
                if read.same_elements(lower._replace(offset=gap * is_upper)):
                    return Half(is_upper, gap)
    return None
