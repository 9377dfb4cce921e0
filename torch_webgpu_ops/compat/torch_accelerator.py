"""`torch.accelerator`, `torch.Event` and `torch.Generator`, which torch serves only from C++ back ends."""

from typing import Any

import torch
from torch import Event as _StockEvent
from torch import Generator as _CpuGenerator
from torch.types import Device

from ..device import module
from ..device.displaced import DISPLACED, has_cuda, is_in_use
from ..device.storage import DEVICE, NAME, is_ours
from ..device.streams import Event
from ..lowering.aten.pointwise.random import GENERATOR
from ..runtime.opaque import opaque
from ..torch_private import OpOverloadPacket
from .table import around, replaces

_ONLY_CPP = "Torch serves it only from a back end in C++."
_library = torch.library.Library("aten", "IMPL")  # A registration lasts as long as its library.


def _on_both(name: str) -> None:
    """Calls the function of this device and of the displaced one, since the program may be using either."""
    getattr(module, name)()
    for kind in filter(is_in_use, DISPLACED):
        getattr(torch.get_device_module(kind), name)()


@around("torch:_C._accelerator_synchronizeDevice", reason=_ONLY_CPP)
def accelerator_synchronize(*_: object) -> None:
    _on_both("synchronize")


@around("torch:_C._accelerator_emptyCache", reason=_ONLY_CPP)
def accelerator_empty_cache(_: object) -> None:
    _on_both("empty_cache")


@around("torch:_C._accelerator_isAllocatorInitialized", reason=_ONLY_CPP)
def accelerator_allocator(_: object) -> bool:
    return True


@around("torch:_C._accelerator_resetPeakStats", reason=_ONLY_CPP)
def accelerator_reset_peaks(*_: object) -> None:
    module.reset_peak_memory_stats()


@around("torch:_C._accelerator_getMemoryInfo", reason=_ONLY_CPP)
def accelerator_memory(*_: object) -> tuple[int, int]:
    return module.mem_get_info()


@around("torch:_C._accelerator_getDefaultGenerator", reason=_ONLY_CPP, is_optional=True)
def accelerator_generator(*_: object) -> torch.Generator:
    return GENERATOR


@around("torch:_C._accelerator_getDeviceStats", reason=_ONLY_CPP)
def accelerator_statistics(*_: object) -> dict[str, object]:
    allocated = {"current": module.memory_allocated(), "peak": module.max_memory_allocated()}
    reserved = {"current": module.memory_reserved(), "peak": module.max_memory_reserved()}
    return {"allocated_bytes": {"all": allocated}, "reserved_bytes": {"all": reserved}}


class _StandIn(type(_CpuGenerator)):  # type: ignore[misc]
    """The metaclass of a stand-in for a class of torch's, whose constructor gives one of `makes`."""

    def __instancecheck__(cls, value: object) -> bool:
        return issubclass(type(value), cls)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, cls.makes) if "makes" in vars(cls) else cls in other.__mro__


class Generator(_CpuGenerator, metaclass=_StandIn):
    makes = _CpuGenerator

    def __new__(cls, device: Device = "cpu") -> Any:
        if is_ours(device):
            return _CpuGenerator.__new__(_DeviceGenerator)
        kind = _CpuGenerator if cls is Generator else cls
        return _CpuGenerator.__new__(kind, device)  # type: ignore[call-arg]


class _DeviceGenerator(Generator):
    """Underneath it is a CPU's generator, which gives each draw on the device its key."""

    device = DEVICE

    def __reduce__(self) -> Any:
        return Generator, (NAME,), super().__reduce__()[2]


class AnyEvent(_StockEvent, metaclass=_StandIn):
    makes = _StockEvent, Event

    def __new__(cls, device: Device = None, **options: bool) -> Any:
        device = device or ("cuda" if has_cuda() else NAME)
        if cls is AnyEvent and is_ours(device):
            return Event(**options)
        kind = _StockEvent if cls is AnyEvent else cls
        return _StockEvent.__new__(kind, device, **options)  # type: ignore[call-arg]


def _pin_memory(tensor: torch.Tensor, device: Device = None) -> torch.Tensor:
    """WebGPU has no pinned memory, and uploads any as fast. CUDA's is kept for a program that uses CUDA."""
    return torch.empty_like(tensor, pin_memory=has_cuda()).copy_(tensor)


@replaces("torch:Generator", reason=_ONLY_CPP)
def generator_class(_: type) -> type:
    return Generator


@replaces("torch:Event", reason=_ONLY_CPP)
def event_class(_: type) -> type:
    return AnyEvent


@replaces("torch:ops.aten._pin_memory", reason="Torch would ask this device for an allocator of host memory.")
def pinned_memory(op: OpOverloadPacket) -> OpOverloadPacket:
    _library.impl(op.default, opaque(_pin_memory), "CPU")
    return op
