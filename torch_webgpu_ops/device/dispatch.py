"""Makes the function that torch's dispatcher calls for each kind of op."""

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import InvalidArgumentError
from ..lowering.table import aten, functional_twin, out_names
from ..ops.registry import Op
from ..runtime.opaque import opaque
from . import eager
from .cpu_fallback import run_on_cpu
from .overlap import check_overlap
from .storage import is_on_device, names_another_device
from .transfer import download, upload

Kernel = Callable[..., Any]
_TAKE_CPU_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


def _on_device(values: Any) -> Any:
    return tree_map_only(
        torch.Tensor, lambda tensor: tensor if is_on_device(tensor) else upload(tensor), values
    )


def lowered(op: OpOverload) -> Kernel:
    @opaque
    def kernel(*args: Any, **kwargs: Any) -> Any:
        return eager.run(op, args, kwargs)

    @opaque
    def indexing(tensor: torch.Tensor, *args: Any) -> Any:
        if not is_on_device(tensor):
            raise InvalidArgumentError(
                f"{op}: the tensor is on {tensor.device}, so its indices must be there too"
            )
        return eager.run(op, (tensor, *_on_device(args)), {})

    @opaque
    def factory(*args: Any, **kwargs: Any) -> Any:
        if names_another_device(kwargs):  # Of a device tensor it needs only the shape.
            return op._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        return eager.run(op, args, kwargs)

    if out_names(op):
        return _with_out(op)
    if any(argument.name == "device" for argument in op._schema.arguments):
        return factory
    return indexing if op.overloadpacket in _TAKE_CPU_INDICES else kernel


def _with_out(op: OpOverload) -> Kernel:
    names, twin = out_names(op), functional_twin(op)
    assert twin is not None

    @opaque
    def kernel(*args: Any, **kwargs: Any) -> Any:
        outs = [kwargs[name] for name in names]
        results = tree_leaves(
            twin(*args, **{key: value for key, value in kwargs.items() if key not in names})
        )
        for out, result in zip(outs, results, strict=True):
            is_cast = torch.Tag.pointwise in op.tags and torch.can_cast(result.dtype, out.dtype)
            if out.dtype != result.dtype and not is_cast:
                return run_on_cpu(op, args, kwargs, "`out` has another dtype than the result")
            check_overlap(op, out, args)
        for out, result in zip(outs, results, strict=True):
            out.resize_(result.shape).copy_(result)
        return outs[0] if len(outs) == 1 else tuple(outs)

    return kernel


def random(op: OpOverload, keyed: OpOverload) -> Kernel:
    @opaque
    def kernel(out: torch.Tensor, *options: Any, generator: torch.Generator | None = None) -> Any:
        def fall_back(*call: Any) -> Any:
            return run_on_cpu(op, (out, *options), {"generator": generator}, reason=call[-1])

        key = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
        return eager.run(keyed, (out, upload(key), *options), {}, fall_back)

    return kernel


def custom(op: Op) -> Kernel:
    """Its tensors may be on either side. The result lives where the first one does."""
    overload = getattr(torch.ops.webgpu, op.name).default

    @opaque
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if all(is_on_device(value) for value in args if isinstance(value, torch.Tensor)):
            return eager.run(overload, args, kwargs)
        request = op.request(*args, **kwargs)
        if op.check_values:
            op.check_values(request)
        results = eager.run(overload, _on_device(args), kwargs)
        return results if is_on_device(args[0]) else tree_map_only(torch.Tensor, download, results)

    return kernel


@opaque
def without_kernel(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return run_on_cpu(op, args, kwargs, "it has no kernel")
