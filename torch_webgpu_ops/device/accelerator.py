"""`torch.accelerator`, `torch.Event` and `torch.Generator`, which torch serves only from C++ back ends."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Event as _StockEvent
from torch import Generator as _CpuGenerator

from .. import torch_private
from . import module
from .storage import DEVICE, NAME, is_ours
from .streams import Event

_displaced: list[str] = []


def has_cuda() -> bool:
    """Then a program that names no device means CUDA, as it did before this one was registered."""
    return "cuda" in _displaced and torch.cuda.is_available()


def _on_both(name: str) -> Callable[..., None]:
    """The program may be using either."""

    def call(*_: Any) -> None:
        getattr(module, name)()
        for other in map(torch.get_device_module, _displaced):
            if getattr(other, "is_initialized", other.is_available)():
                getattr(other, name)()

    return call


def _statistics(index: int) -> dict[str, Any]:
    allocated = {"current": module.memory_allocated(), "peak": module.max_memory_allocated()}
    reserved = {"current": module.memory_reserved(), "peak": module.max_memory_reserved()}
    return {"allocated_bytes": {"all": allocated}, "reserved_bytes": {"all": reserved}}


class _StandIn(type(_CpuGenerator)):  # type: ignore[misc]
    """Of a class that takes the place of one of torch's, and whose constructor gives one of `makes`."""

    def __instancecheck__(cls, value: Any) -> bool:
        return issubclass(type(value), cls)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, cls.makes) if "makes" in vars(cls) else cls in other.__mro__


class Generator(_CpuGenerator, metaclass=_StandIn):
    makes = _CpuGenerator

    def __new__(cls, device: Any = "cpu") -> Any:
        if is_ours(device):
            return _CpuGenerator.__new__(_DeviceGenerator)
        return _CpuGenerator.__new__(_CpuGenerator if cls is Generator else cls, device)  # type: ignore[call-arg]


class _DeviceGenerator(Generator):
    """Underneath it is a CPU's, which gives each draw on the device its key."""

    device = DEVICE

    def __reduce__(self) -> Any:
        return Generator, (NAME,), super().__reduce__()[2]


class AnyEvent(_StockEvent, metaclass=_StandIn):
    makes = _StockEvent, Event

    def __new__(cls, device: Any = None, **options: Any) -> Any:
        device = device or ("cuda" if has_cuda() else NAME)
        if cls is AnyEvent and is_ours(device):
            return Event(**options)
        return _StockEvent.__new__(_StockEvent if cls is AnyEvent else cls, device, **options)  # type: ignore[call-arg]


def pin_memory(tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
    """WebGPU has no pinned memory, and uploads any as fast. CUDA's is kept for a program that uses CUDA."""
    return torch.empty_like(tensor, pin_memory=has_cuda()).copy_(tensor)


def serve_accelerator(displaced: str | None) -> None:
    _displaced.extend([displaced] if displaced else [])
    for name, ours in {
        "accelerator_synchronize": _on_both("synchronize"),
        "accelerator_empty_cache": _on_both("empty_cache"),
        "accelerator_has_allocator": lambda: True,
        "accelerator_statistics": _statistics,
        "accelerator_reset_peaks": module.reset_peak_memory_stats,
        "accelerator_memory": module.mem_get_info,
    }.items():
        torch_private.replace(name, ours)
    vars(torch).update(Generator=Generator, Event=AnyEvent)
