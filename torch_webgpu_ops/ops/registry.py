"""Makes an op's parts into `torch.ops.webgpu.<name>`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from ..runtime.custom_ops import Op, Results, announce, as_returned, as_tuple
from ..runtime.opaque import OpaqueWhenCalled
from . import host_call

LIBRARY = torch.library.Library("webgpu", "DEF")


class AutogradContext(Protocol):
    """What an op's gradient uses of autograd's `ctx`. Torch's `FunctionCtx` declares little of it."""

    needs_input_grad: Sequence[bool]
    save_for_backward: Callable[..., None]
    saved_tensors: Sequence[Any]  # An absent tensor is None.
    non_tensors: Sequence[Any]  # All else that the op saves.


def _batched(op: Op, info: Any, dims: Sequence[int | None], /, *args: Any, **kwargs: object) -> object:
    """Runs the op under `vmap`: in one call if it can fold the new axis in, and else once for each slice."""
    call = getattr(torch.ops.webgpu, op.name)
    args = tuple(arg if dim is None else arg.movedim(dim, 0) for arg, dim in zip(args, dims, strict=False))
    mapped = [dim is not None for dim in dims][: len(args)]

    def slice_at(index: int) -> list[object]:
        return [arg[index] if is_mapped else arg for arg, is_mapped in zip(args, mapped, strict=True)]

    shapes = op.request(*slice_at(0), **kwargs).output_shapes
    if op.fold and (folded := op.fold(info.batch_size, mapped, *args)):
        outs = as_tuple(call(*folded, **kwargs))
        results = [out.reshape(info.batch_size, *shape) for out, shape in zip(outs, shapes, strict=True)]
    else:
        slices = (as_tuple(call(*slice_at(index), **kwargs)) for index in range(info.batch_size))
        results = [torch.stack(parts) for parts in zip(*slices, strict=True)]
    return as_returned(results), as_returned([0] * len(results))


def _fake(op: Op, /, *args: object, **kwargs: object) -> Results:
    request = op.request(*args, **kwargs)
    first = request.tensors[0]
    assert first is not None
    return as_returned([first.new_empty(shape, dtype=dtype) for shape, dtype in request.outputs()])


def register(op: Op, signature: str) -> None:
    LIBRARY.define(op.name + signature, tags=[torch.Tag.pt2_compliant_tag])
    LIBRARY.impl(op.name, OpaqueWhenCalled(host_call.run, op), "CompositeExplicitAutograd")
    torch.library.register_fake(f"webgpu::{op.name}", functools.partial(_fake, op), lib=LIBRARY)
    torch.library.register_vmap(f"webgpu::{op.name}", functools.partial(_batched, op), lib=LIBRARY)
    announce(op)


def register_gradient(name: str, save: Callable[..., None] | None, backward: Callable[..., object]) -> None:
    torch.library.register_autograd(f"webgpu::{name}", backward, setup_context=save, lib=LIBRARY)


def name_of(op: object) -> str:
    return str(op).removeprefix("webgpu.").removesuffix(".default")
