"""Writes jobs and kernel calls on the tape, in a form that the device can run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..errors import NoVariantError
from ..ir.job import Job, Store
from ..ir.node import Node, constant, kind_of, load
from ..ir.pieces import pieces
from ..ir.step import Step, binding_limit, unsafe_reads, window_bytes
from ..ir.view import NO_SLOT, View
from ..planner.layout import DTYPES, stored_dtype
from ..runtime.planning import dtype_name, torch_dtype
from .tape import ACTIVE, view_of


def broadcast(view: View, shape: Sequence[int]) -> View:
    extra = len(shape) - len(view.shape)
    if extra < 0 or any(size not in (1, full) for size, full in zip(view.shape, shape[extra:], strict=True)):
        raise NoVariantError(f"{list(view.shape)} does not broadcast to {list(shape)}")
    return view._replace(shape=tuple(shape), strides=(0,) * extra + view.steps)


def operand(value: Any, shape: Sequence[int], dtype: torch.dtype) -> Node:
    """A tensor or a number, as `dtype`. A CPU tensor here has one element."""
    name = dtype_name(dtype)
    if isinstance(value, torch.Tensor) and value.is_meta:
        return load(broadcast(view_of(value), shape)).cast(name)
    number = value.item() if isinstance(value, torch.Tensor) else value
    kind = kind_of(name)
    return constant(bool(number), kind) if dtype == torch.bool else constant(number, kind).cast(name)


def store(view: View, value: Node, scatter: tuple[Node, ...] = (), accumulates: bool = False) -> Store:
    stored = value.cast("bool") if view.dtype == "bool" else value.as_kind(kind_of(view.dtype))
    is_rounded_anyway = stored.op == "narrow" and stored.detail == view.dtype and not accumulates
    return Store(view, stored.args[0] if is_rounded_anyway else stored, scatter, accumulates)


def assign(out: torch.Tensor, value: Node) -> None:
    emit(Job((store(view_of(out), value),)))


def emit(job: Job) -> None:
    if job.numel == 0:
        return
    tape = ACTIVE.get()
    for view in job.views:
        _check_bounds(view)
    snapshots = {
        view: _snapshot(view) for view in unsafe_reads(job, frozenset(s.view.slot for s in job.stores))
    }
    if snapshots:
        job = job.rewrite(
            lambda n: replace(n, detail=snapshots.get(n.detail, n.detail)) if n.op == "load" else n
        )
    tape.steps += [Step.generated([piece]) for piece in pieces(job, binding_limit(tape.profile))]


def _check_bounds(view: View) -> None:
    first, end = view.extent
    if (view.slot == NO_SLOT or view.reach) and end - first >= 2**31:
        raise NoVariantError("kernels count positions in 32 bits")
    if view.slot != NO_SLOT and end * DTYPES[view.dtype].itemsize > ACTIVE.get().storages[view.slot].nbytes():
        raise NoVariantError("it would reach past the end of a tensor")


def _snapshot(view: View) -> View:
    """The same view of a copy, for a job that overwrites what it reads."""
    first, end = view.extent
    copy = view_of(torch.empty(end - first, dtype=torch_dtype(view.dtype), device="meta"))
    emit(Job((Store(copy, load(copy._replace(slot=view.slot, offset=first))),)))
    return view._replace(slot=copy.slot, offset=view.offset - first)


def launch(
    op: str,
    inputs: Sequence[torch.Tensor | None],
    outputs: Sequence[torch.Tensor],
    attrs: Mapping[str, Any],
    job: Job | None = None,
) -> None:
    """A call of a hand-written kernel. `job` does the same, and may be fused."""
    tape = ACTIVE.get()
    manifest = tape.settings.catalog.manifest(op)

    def in_words(tensor: torch.Tensor) -> torch.dtype:
        name = dtype_name(tensor.dtype)
        kind_of(name)  # Refuses a dtype that no kernel takes.
        return torch_dtype(stored_dtype(name, manifest.packed))

    def readable(tensor: torch.Tensor, is_strided: bool) -> View:
        view, ready = view_of(tensor), tensor.to(in_words(tensor))
        is_plain = view.layout.is_dense and not view.layout.lead
        if not is_plain and not (is_strided and window_bytes([view]) <= binding_limit(tape.profile)):
            ready = ready.clone(memory_format=torch.contiguous_format)
        return view_of(ready)._replace(dtype=view.dtype)

    strided = [tensor.strided for tensor in manifest.inputs] + [False] * len(inputs)
    views = tuple(None if t is None else readable(t, flag) for t, flag in zip(inputs, strided, strict=False))
    written = [
        out if in_words(out) == out.dtype else torch.empty_like(out, dtype=in_words(out)) for out in outputs
    ]
    targets = tuple(
        view_of(to)._replace(dtype=dtype_name(out.dtype)) for to, out in zip(written, outputs, strict=True)
    )
    tape.steps.append(
        Step(op, (job,) if job and job.numel and manifest.packed else (), views, targets, attrs)
    )
    for out, words in zip(outputs, written, strict=True):
        if words is not out:
            out.copy_(words)
