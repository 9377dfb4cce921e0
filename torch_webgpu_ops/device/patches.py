"""The few places where torch has no hook for a device written in Python. Other devices pass through."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import torch_private
from ..lowering.layouts import convolution_format
from ..lowering.stand_ins import FLOATS
from .storage import DEVICE, NAME, Storage, allocate, as_bytes, touches_device
from .transfer import upload


def _new_storage(cls: Any, *args: Any, **kwargs: Any) -> Storage:
    if kwargs.get("device") is None or torch.device(kwargs["device"]).type != NAME:
        return torch_private.StorageBase.__new__(cls, *args, **kwargs)
    if args and not isinstance(args[0], int):
        return upload(as_bytes(torch.UntypedStorage(*args))).untyped_storage()
    return allocate(args[0] if args else 0)


def _read_file(storage: Storage, *args: Any) -> Storage:
    host: Any = torch.UntypedStorage(storage.nbytes())
    as_bytes(storage).copy_(as_bytes(torch_private.read_storage(host, *args)))
    return storage


def _swap_bytes(storage: Storage, itemsize: int) -> None:
    elements = as_bytes(storage).view(-1, itemsize)
    elements.copy_(elements.flip(1))


def _diverted(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """Sends the calls whose first argument is on the device to `ours`."""

    @functools.wraps(theirs)
    def either(first: Any, *args: Any, **kwargs: Any) -> Any:
        return (ours if first.device.type == NAME else theirs)(first, *args, **kwargs)

    return either


def _fused_where_possible(by_lists: Callable[..., None], fused: Callable[..., None]) -> Callable[..., None]:
    """Torch fuses an optimizer only on request. Its state stays as it is, with the steps on the CPU."""

    @functools.wraps(by_lists)
    def step(params: list[torch.Tensor], grads: Any, state: Any, *args: Any, **options: Any) -> None:
        is_plain = (
            not torch.compiler.is_compiling()
            and all(own.device == DEVICE and own.dtype in FLOATS for own in params)
            and not any(map(torch.is_tensor, options.values()))
            and not any(map(options.get, ("differentiable", "has_sparse_grad")))
            and len({own is None for own in state}) == 1
        )
        (fused if is_plain else by_lists)(params, grads, state, *args, **options)

    return step


def _without_float64(unscale: Callable[..., None]) -> Callable[..., None]:
    """`GradScaler` inverts its scale in float64 and rounds it, which gives what float32 gives."""

    @functools.wraps(unscale)
    def unscale_(scaler: Any, optimizer: Any) -> None:
        scale = torch_private.scale_of(scaler) if scaler.is_enabled() else None
        if scale is None or scale.device != DEVICE:
            return unscale(scaler, optimizer)
        scale.double = scale.float
        try:
            unscale(scaler, optimizer)
        finally:
            del scale.double

    return unscale_


def _ours_for_our_graphs(inductor: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` takes Inductor by default, which has no code for this device."""

    @functools.wraps(inductor)
    def compile_graph(wrapper: Any, module: Any, inputs: Any, **options: Any) -> Any:
        if touches_device(module, inputs):
            return torch_private.lookup_backend(NAME)(module, inputs)
        return inductor(wrapper, module, inputs, **options)

    return compile_graph


_PRIVATE: dict[str, Callable[..., Any]] = {
    # Torch would read and write at the storage's address.
    "write_storage": lambda storage, *args: torch_private.write_storage(storage.cpu(), *args),
    "read_storage": _read_file,
    "swap_storage_bytes": _swap_bytes,
    # The compiler would trace every convolution's result as contiguous.
    "convolution_format": convolution_format,
    # Torch's formats numbers in float64, with an op for each question about them.
    "format_tensor": lambda tensor, indent: torch_private.format_tensor(tensor.detach().cpu(), indent),
}


def apply_patches() -> None:
    # Torch's versions need an allocator, which only C++ can register.
    storages: Any = torch.UntypedStorage
    storages.__new__, storages.new = (
        staticmethod(_new_storage),
        _diverted(storages.new, lambda _: allocate(0)),
    )
    for name, ours in _PRIVATE.items():
        torch_private.replace(name, _diverted(getattr(torch_private, name), ours))
    for name in ("adam", "sgd"):
        pair = (getattr(torch_private, f"{kind}_{name}") for kind in ("multi_tensor", "fused"))
        torch_private.replace(f"multi_tensor_{name}", _fused_where_possible(*pair))
    torch_private.replace("inductor", _ours_for_our_graphs(torch_private.inductor))
    scalers: Any = torch.amp.GradScaler
    scalers.unscale_ = _without_float64(scalers.unscale_)
    # nn.MultiheadAttention and nn.TransformerEncoder send the device of this name to fused CPU and CUDA
    # kernels and to nested tensors. Their usual path stays on the GPU.
    torch_private.replace("name_for_fused_layers", "privateuseone")
