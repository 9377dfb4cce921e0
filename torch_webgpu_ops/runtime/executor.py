"""Runs a call: of an op on CPU tensors, of an eager op, of a compiled graph or of a replay."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ..gpu.context import Gpu
from ..gpu.native import Handle
from .bound import BoundProgram, TimedProgram
from .pieces import in_pieces
from .program import Call
from .streaming import with_weights
from .traces import TracedCall
from .transfers import transfer

_SHARED = BoundProgram()  # It serves callers that have too many programs to keep one for each.


def run(
    gpu: Gpu,
    call: Call,
    table: list[Handle],
    is_timed: bool,
    bound: BoundProgram = _SHARED,
    host: Sequence[torch.Tensor | None] = (),
) -> list[TracedCall]:
    """Queues the call, and returns its kernels. The caller holds the GPU's lock.

    `table` has the buffers of the inputs and the results, and `host` those that are CPU tensors.
    """
    program = call.program
    if is_timed or call.cost > gpu.stream.budget:
        call, kernel_of = in_pieces(call, gpu.stream.budget)
        bound = TimedProgram() if is_timed else BoundProgram()
    if call.scratch:
        scratch = bound.borrow(gpu, call.scratch)
        table += [buffer.handle for buffer in scratch]
    if program.may_fault:
        table.append(gpu.faults.watch())
    if gpu.pager.pages:
        call, host, borrowed = with_weights(gpu, call, table, host)
        bound = BoundProgram() if borrowed and not is_timed else bound  # Nothing can be encoded ahead.
    stages = (call.is_cached and gpu.kernels.bound[call, *table]) or bound.bind(gpu, call, table)
    for transfers, dispatches, nbytes, cost in stages:
        if transfers:
            transfer(gpu, transfers, table, host)
        else:
            bound.submit(gpu, dispatches, nbytes, cost)
    if is_timed and isinstance(bound, TimedProgram):
        seconds = [0.0] * len(program.kernels)
        for kernel, spent in zip(kernel_of, bound.seconds, strict=True):
            seconds[kernel] += spent
        return [replace(kernel, gpu_seconds=s) for kernel, s in zip(program.kernels, seconds, strict=True)]
    return program.kernels
