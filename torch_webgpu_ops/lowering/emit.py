"""Writes jobs and kernel calls on the tape."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..errors import NoVariantError
from ..ir.job import Job, Store
from ..ir.node import Node, constant, kind_of, load
from ..ir.splitting import Cut
from ..ir.step import Step
from ..ir.view import NO_SLOT, View
from ..planner.layout import DTYPES
from ..runtime.tensors import dtype_name
from ..symbolic.numbers import as_number, as_numbers
from .table import Tensors
from .tape import ACTIVE, view_of

Operand = Tensor | float


def broadcast(view: View, shape: Sequence[int]) -> View:
    shape, extra = as_numbers(shape), len(shape) - len(view.shape)
    if extra < 0 or any(size not in (full, 1) for size, full in zip(view.shape, shape[extra:], strict=True)):
        raise NoVariantError(f"{list(view.shape)} does not broadcast to {list(shape)}")
    return view._replace(shape=shape, strides=(0,) * extra + view.steps)


def operand(value: Operand, shape: Sequence[int], dtype: torch.dtype) -> Node:
    """Reads a tensor or a number as `dtype`. A CPU tensor here has one element."""
    name = dtype_name(dtype)
    if isinstance(value, Tensor) and value.is_meta:
        return load(broadcast(view_of(value), shape)).cast(name)
    number, kind = ACTIVE.get().number_in(value), kind_of(name)
    return constant(bool(number), kind) if dtype == torch.bool else constant(number, kind).cast(name)


def assign(out: Tensor, value: Node) -> None:
    emit(Job((Store.of(view_of(out), value),)))


def checked(values: Tensor, is_valid: Tensor, fault: int) -> Tensor:
    """Returns a copy, whose kernel reports the fault unless all are valid. The host cannot look at them."""
    copy = torch.empty_like(values)
    value, test = (operand(tensor, values.shape, tensor.dtype) for tensor in (values, is_valid))
    assign(copy, value.checked(test, fault))
    return copy


def emit(job: Job) -> None:
    tape = ACTIVE.get()
    for view in job.views if job.numel else ():
        first, end = view.extent
        if (view.slot == NO_SLOT or view.reach) and end - first >= 2**31:
            raise NoVariantError("kernels count positions in 32 bits")
        if view.slot != NO_SLOT and end * DTYPES[view.dtype].itemsize > tape.nbytes(view.slot):
            raise NoVariantError("it would reach past the end of a tensor")
    tape.graph.add_job(job)


def kernel_arguments(
    inputs: Sequence[Tensor | None], outputs: Tensors, attrs: Mapping[str, object]
) -> tuple[tuple[View | None, ...], tuple[View, ...], dict[str, object]]:
    views = tuple(None if tensor is None else view_of(tensor) for tensor in inputs)
    plain = {k: list(as_numbers(v)) if isinstance(v, list) else as_number(v) for k, v in attrs.items()}
    return views, tuple(map(view_of, outputs)), plain


def launch(
    op: str,
    inputs: Sequence[Tensor | None],
    outputs: Tensors,
    attrs: Mapping[str, object],
    cuts: Sequence[Cut] = (),
) -> None:
    """Writes down a call of a hand-written kernel."""
    ACTIVE.get().graph.add_kernel(Step(op, (), *kernel_arguments(inputs, outputs, attrs)), cuts)
