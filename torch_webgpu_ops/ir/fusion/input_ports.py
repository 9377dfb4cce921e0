"""Lets a kernel compute an input as it reads it, where that is cheaper than writing the input out.

A kernel may read each element many times, and then does the work as often. Costs are in simple instructions.
"""

from dataclasses import replace

from ...planner.layout import DTYPES
from ...planner.ports import GROUP
from ...symbolic.numbers import sure_factor, usual
from ..job import Job, Store
from ..step import Step
from ..view import NO_SLOT, View
from .flow import Flow

_MEMORY_BYTE, _CACHED_BYTE = 10.0, 2.5  # GPUs of all sizes do about ten instructions for each byte of memory.
_DISPATCH = 1e6  # Even a small GPU does so many instructions in the time that a dispatch adds.
_SECTOR = 32  # The bytes that a lone element brings with it.
_CROWDING = 1.5  # A large kernel has fewer threads to hide latency with than an elementwise one.
_AXIS = 12  # The cost of the division that finds a coordinate.
_MAX_AXES = 3  # More axes, as a convolution's windows have, slow a kernel more than a port saves.
_MAX_LOADS = 6  # A driver copies a port to each unrolled read, and with more may compile for minutes.
_NORM = 64  # The work of a layer norm with a weight and a bias, and a little more.
_DEAR = {"divide": 8, "sqrt": 8, "exp": 4, "rsqrt": 4, "narrow": 4, "constant": 0}
_DEAR |= dict.fromkeys(["expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "power", "scramble"], 30)


def fill_ports_with_norms(flow: Flow) -> None:
    fill_input_ports(flow, with_reductions=True)


def fill_input_ports(flow: Flow, with_reductions: bool = False) -> None:
    for place in reversed(list(flow.steps)):
        step = flow.steps[place]
        if not step.job or bool(step.job.row_axes) != with_reductions or not step.job.fits_a_port:
            continue
        if not (consumers := flow.sole_consumers(place)):
            continue
        job, loads, joined = step.job.simplified(), 0, {}
        for at in consumers:
            if (outcome := _joined(flow, flow.steps[at], job, step.sources)) is None:
                break
            joined[at], loads = outcome[0], loads + outcome[1]
        else:
            # A manifest offers a team only where a dispatch costs more than a norm in every workgroup.
            is_cheap = _work(job) <= _NORM if job.row_axes else _is_cheaper(job, loads)
            pays_off = len(job.shape) <= _MAX_AXES and is_cheap
            if pays_off and all(map(flow.fits, joined.values())):
                flow.remove(place)
                for at, kernel in joined.items():
                    flow.put(at, kernel)


def _joined(flow: Flow, kernel: Step, job: Job, sources: tuple[str, ...]) -> tuple[Step, int] | None:
    """The kernel with the job in the ports that read its result, and how many elements it reads there."""
    written = job.stores[0].view
    if not kernel.outputs or written.offset or not written.layout.is_dense:
        return None
    # The value is rounded as storing it would, so fusion changes no result.
    filling = Job(
        (Store(written._replace(slot=NO_SLOT), job.stores[0].value.stored_as(written.dtype)),), job.row_axes
    )
    inputs, ports, names = list(kernel.inputs), dict(kernel.ports), []
    for index, (view, declared) in enumerate(zip(inputs, flow.target.tensors(kernel), strict=False)):
        if view and view.slot == written.slot:
            if not (declared and declared.port) or view.dtype != written.dtype or view.extent[1] > job.numel:
                return None
            inputs[index], ports[index] = view._replace(slot=NO_SLOT), filling
            names.append(declared.name)
    joined = replace(kernel, inputs=tuple(inputs), ports=ports, sources=sources + kernel.sources)
    if written.slot in joined.reads or not flow.target.takes(kernel):
        return None
    offers = [flow.offer(kernel, name) for name in names]
    if job.row_axes and (len(offers) > 1 or not offers[0].team or _reduces(kernel)):
        return None
    return joined, sum(offer.loads for offer in offers)


def _reduces(kernel: Step) -> bool:
    return any(job.row_axes for job in kernel.ports.values())


def _work(job: Job) -> int:
    return sum(_DEAR.get(node.op, 1) for node in job.nodes)


def _bytes_moved(view: View) -> int:
    if not all(view.steps):
        return 0  # It is broadcast, so it is small.
    return DTYPES[view.dtype].itemsize if abs(view.steps[-1]) == 1 else _SECTOR


def _is_cheaper(job: Job, loads: int) -> bool:
    group = GROUP if sure_factor(job.shape[-1]) % GROUP == 0 else 1
    work = _work(job) + _AXIS * (len(job.shape) - 1) / group
    read = sum(_bytes_moved(node.detail) for node in job.loads)
    itemsize = DTYPES[job.stores[0].view.dtype].itemsize
    repeats = loads - job.numel
    in_port = loads * work * _CROWDING + repeats * read * _CACHED_BYTE
    written_out = job.numel * (work + 2 * itemsize * _MEMORY_BYTE) + repeats * itemsize * _CACHED_BYTE
    return len(job.loads) <= _MAX_LOADS and usual(in_port) <= usual(written_out) + _DISPATCH
