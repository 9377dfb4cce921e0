"""Joins the elementwise work on a product, such as an activation or a residual, to the product's kernel."""

from dataclasses import replace

from ..node import Node
from ..step import Step
from .flow import Flow


def attach_epilogues(flow: Flow) -> None:
    for place in reversed(list(flow.steps)):
        consumers = flow.sole_consumers(place)
        if flow.steps[place].op == "fused_matmul" and len(consumers) == 1:
            joined = _join(flow.steps[place], flow.steps[consumers[0]])
            if joined and joined.fits(flow.profile):
                flow.remove(place)
                flow.put(consumers[0], joined)


def _join(product: Step, consumer: Step) -> Step | None:
    """The consumer must turn each element of the product into the same element of its own result."""
    job, (result,) = consumer.job, product.outputs
    if job is None or job.row_axes or len(job.stores) > 1 or any(node.op == "checked" for node in job.nodes):
        return None
    written = job.stores[0].view
    if not written.is_block or (written.dtype, written.extent) != (result.dtype, result.extent):
        return None
    own = written._replace(slot=result.slot)
    if not all(own.same_elements(node.detail) for node in job.loads if node.detail.slot == result.slot):
        return None
    given = Node("given", "f32").cast(result.dtype)
    epilogue = job.rewrite(
        lambda node: given if node.op == "load" and node.detail.slot == result.slot else node
    )
    outputs = (result._replace(slot=written.slot),)
    joined = replace(product, outputs=outputs, epilogue=epilogue, sources=product.sources + consumer.sources)
    return None if result.slot in joined.reads else joined
