"""Lets a kernel do the elementwise work on its result, such as an activation, as it stores it."""

from dataclasses import replace

from ..job import Job
from ..node import Node, kind_of
from ..view import NO_SLOT, View
from .flow import Flow


def fill_output_ports(flow: Flow) -> None:
    for place in reversed(list(flow.steps)):
        kernel, consumers = flow.steps[place], flow.sole_consumers(place)
        if len(kernel.outputs) != 1 or len(consumers) != 1 or not (consumer := flow.steps[consumers[0]]).job:
            continue
        declared, (result,) = flow.target.tensors(kernel)[-1], kernel.outputs
        if declared and declared.port and (filling := _filling(result, consumer.job)):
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
    """The job must take each element of the result once, and write in the order in which they lie."""
    if not job.fits_a_port:
        return None
    job = job.simplified()
    reads = [node.detail for node in job.loads if node.detail.slot == result.slot]
    for read in reads:
        if not read.layout.is_dense or (read.dtype, read.extent) != (result.dtype, result.extent):
            return None
    if not reads or not result.is_block or result.offset:
        return None
    value = Node("stored_value", kind_of(result.dtype)).stored_as(result.dtype)
    return job.rewrite(lambda node: value if node.op == "load" and node.detail.slot == result.slot else node)
