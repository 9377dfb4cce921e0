"""The ops that ask the device a question, and get a Python value."""

from typing import Any

import torch

from ..lowering.table import aten
from ..torch_private import dispatch_keys
from .transfer import download


def _item(tensor: torch.Tensor) -> Any:
    return download(tensor).item()


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


def _assert(condition: torch.Tensor, *message: str) -> None:
    aten._assert_async(download(condition), *message)


def _can_share_identity(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """Lets `Module.to` keep each parameter's object, and so keep tied weights tied."""
    return all(
        t.layout == torch.strided
        and t.device.type in ("cpu", "cuda", "webgpu")
        and not t.is_quantized
        and not dispatch_keys(t).has(torch.DispatchKey.Python)
        for t in (tensor, other)
    )


KERNELS: dict[Any, Any] = {
    aten._local_scalar_dense.default: _item,
    aten.equal.default: _equal,
    aten._assert_async.default: _assert,
    aten._assert_async.msg: _assert,
    aten.record_stream.default: lambda tensor, stream: None,  # There is one stream.
}
# Torch defines these on top of the device, so they replace its definition, gradient and all.
OVERRIDES: dict[Any, Any] = {
    aten._has_compatible_shallow_copy_type.default: _can_share_identity,
    # It asks whether a batch may become a nested tensor, which the device does not have.
    aten._nested_tensor_from_mask_left_aligned.default: lambda batch, mask: False,
}
