"""Makes the function that torch's dispatcher calls for each kind of op."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ..errors import InvalidArgumentError, NoVariantError
from ..ir.view import View
from ..lowering.aten.pointwise.random import draw_key
from ..lowering.table import aten, functional_twin, is_factory, is_in_place, out_names
from ..runtime.custom_ops import Op
from ..runtime.opaque import opaque
from ..runtime.tensors import resolved, view_in
from ..torch_private import (
    FakeTensor,
    OpOverload,
    general_kernel,
    has_kernel_for_key,
    is_forward_mode,
    schema_of,
    tree_map_only,
)
from .counted import repeated_places, with_places_for_masks
from .cpu_fallback import run_on_cpu
from .eager import Kernel, eager_kernel
from .overlap import check_overlap
from .storage import buffer_of, is_on_device, names_another_device
from .transfer import download, upload

_DEVICE_KEY = torch.DispatchKeySet(torch.DispatchKey.PrivateUse1)
_PLAIN_KEYS = (_DEVICE_KEY | torch.DispatchKeySet(torch.DispatchKey.AutogradPrivateUse1)).raw_repr()
_FLAG_KEYS = torch.DispatchKey.Conjugate, torch.DispatchKey.Negative
_TAKE_CPU_INDICES = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_, aten._unsafe_index_put


def _on_device(values: tuple[object, ...]) -> tuple[object, ...]:
    return tree_map_only(Tensor, lambda tensor: tensor if is_on_device(tensor) else upload(tensor), values)


def lowered(op: OpOverload) -> Kernel:
    run = eager_kernel(op, with_places_for_masks if op.overloadpacket in _TAKE_CPU_INDICES else run_on_cpu)

    def indexing(tensor: Tensor, *args: object) -> Tensor:
        if not is_on_device(tensor):
            raise InvalidArgumentError(
                f"{op}: the tensor is on {tensor.device}, so its indices must be there too"
            )
        return run(tensor, *_on_device(args))

    def factory(*args: object, **kwargs: object) -> object:
        # Of a tensor it needs only the shape. The compiler passes a fake one to try an op on zeros.
        if names_another_device(kwargs) or (args and type(args[0]) is FakeTensor):
            return general_kernel(op)(*args, **kwargs)
        return run(*args, **kwargs)

    def convolution(*args: object) -> Tensor:
        # The JIT's tracer skips this op, and records the one that torch's own kernel goes on to call.
        return aten._convolution(*args, False, False, True, True) if torch.jit.is_tracing() else run(*args)

    if op is aten.convolution.default:
        return convolution
    if out_names(op):
        return _with_out(op)
    if op is aten.repeat_interleave.Tensor:
        return _with_flags_resolved(op, repeated_places(run))
    if any(has_kernel_for_key(op.name(), key) for key in _FLAG_KEYS):
        return _with_flags_resolved(op, run)
    if any(argument.name == "device" for argument in schema_of(op).arguments):
        return factory
    return indexing if op.overloadpacket in _TAKE_CPU_INDICES else run


def _with_flags_resolved(op: OpOverload, run: Kernel) -> Kernel:
    """Torch resolves a conjugated or negated view before most ops, but leaves it to these."""

    def kernel(*args: Any, **kwargs: object) -> object:
        for value in args:
            if isinstance(value, Tensor) and (value.is_conj() or value.is_neg()):
                result = run(*tree_map_only(Tensor, resolved, args), **kwargs)
                return args[0].copy_(result) if is_in_place(op) else result
        return run(*args, **kwargs)

    return kernel


def _as_view(tensor: Tensor) -> View | None:
    return view_in(tensor, id(buffer_of(tensor))) if is_on_device(tensor) else None


def _with_out(op: OpOverload) -> Kernel:
    names, twin = out_names(op), functional_twin(op)
    assert twin is not None

    def kernel(*args: object, **kwargs: Any) -> object:
        outs = [kwargs[name] for name in names]
        options = {key: value for key, value in kwargs.items() if key not in names}
        if is_factory(op):
            options |= {"dtype": outs[0].dtype, "device": outs[0].device}
        results = [twin(*args, **options)] if len(outs) == 1 else twin(*args, **options)
        for place, (out, result) in enumerate(zip(outs, results, strict=True)):
            is_cast = torch.Tag.pointwise in op.tags and torch.can_cast(result.dtype, out.dtype)
            if out.dtype != result.dtype and not is_cast:
                return run_on_cpu(op, args, kwargs, "`out` has another dtype than the result")
            others = tree_map_only(Tensor, _as_view, [*args, *outs[:place]])
            check_overlap(op, _as_view(out), others)
            if out.shape != result.shape:  # It may grow into an operand.
                check_overlap(op, _as_view(out.resize_(result.shape)), others)
        for out, result in zip(outs, results, strict=True):
            out.copy_(result)
        return outs[0] if len(outs) == 1 else tuple(outs)

    return kernel


def random(op: OpOverload, keyed: OpOverload) -> Kernel:
    run = eager_kernel(keyed, lambda *refused: refused[-1])

    def kernel(out: Tensor, *options: object, generator: torch.Generator | None = None) -> object:
        outcome = run(out, key := draw_key(generator), *options)
        if not isinstance(outcome, str):
            return outcome
        if op is aten.native_dropout.default:  # It would draw from the CPU's generator.
            return run_on_cpu(keyed, (out, key, *options), {}, outcome)
        return run_on_cpu(op, (out, *options), {"generator": generator}, outcome)

    return kernel


def in_one_piece(op: OpOverload, in_parts: Kernel) -> tuple[Kernel, Kernel]:
    """Returns the kernel, and the kernel for autograd, of an op that is defined by others.

    Where nothing needs to see the parts, they make one program, with no views between them.
    """
    run = eager_kernel(op, lambda op, args, kwargs, reason: in_parts(*args, **kwargs))

    def recorded(keys: torch.DispatchKeySet, *args: object, **kwargs: object) -> object:
        if keys.raw_repr() != _PLAIN_KEYS or is_forward_mode():
            return in_parts(*args, **kwargs)
        for value in args if torch.is_grad_enabled() else ():
            if getattr(value, "requires_grad", False):
                return in_parts(*args, **kwargs)
        return run(*args, **kwargs)

    return run, recorded


def custom(op: Op) -> Kernel:
    """Returns a kernel that takes tensors on either side. Its result lives where the first one does."""
    run = eager_kernel(getattr(torch.ops.webgpu, op.name).default)

    def kernel(*args: object, **kwargs: object) -> object:
        if all(is_on_device(value) for value in args if isinstance(value, Tensor)):
            return run(*args, **kwargs)
        request = op.request(*args, **kwargs)
        if op.check_values:
            op.check_values(request)
        results = run(*_on_device(args), **kwargs)
        return results if is_on_device(args[0]) else tree_map_only(Tensor, download, results)

    return kernel


@opaque
def without_kernel(op: OpOverload, *args: object, **kwargs: object) -> object:
    return run_on_cpu(op, args, kwargs, "it has no kernel", widens=True)


@opaque
def without_layout(op: OpOverload, *args: object, **kwargs: object) -> NoReturn:
    raise NoVariantError(
        f"{op}: the webgpu device holds only dense tensors, not sparse or quantized ones; "
        "use .cpu() first, or for an embedding sparse=False"
    )
