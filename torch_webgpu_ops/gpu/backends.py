"""All that differs between the WebGPU implementations underneath."""

import ctypes
import functools
import importlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import FunctionType, MethodType
from typing import Any, Protocol

from ..planner.profile import MatrixConfig
from . import dawn_chains
from .aborts import AbortTrap
from .disk import cache_folder

_LARGEST_BUDDY = 4 << 20
_LOCKING = "implicit-device-synchronization"  # Dawn's feature that lets threads share a device.
_NO_CHECKS = 0  # The flags of those that wgpu adds to a shader.


class GPUDevice(Protocol):
    """What we use of either package's device."""

    _internal: object
    features: set[str]
    queue: Any


class GPUAdapter(Protocol):
    """What we use of either package's adapter."""

    _internal: object
    features: set[str]
    info: Mapping[str, Any]
    limits: Mapping[str, int]
    request_device_sync: Callable[..., GPUDevice]


class Backend(ABC):
    """A Python WebGPU package. Making one imports it."""

    name: str
    package: str
    _binding: str
    features: dict[str, str]  # The features that kernels use: the package's name, then WebGPU's.
    max_unsubmitted = math.inf  # Command buffers that may be encoded in vain.
    implied_extensions: tuple[str, ...] = ()  # Its compiler has them, and refuses their `enable`.

    def __init__(self, checked: bool) -> None:
        self.checked = checked
        self.module = importlib.import_module(self.package)
        self.api, self._extras, self._helpers = (
            importlib.import_module(f"{self.package}.backends.{self._binding}.{name}")
            for name in ("_api", "extras", "_helpers")
        )

    def request_device(self, adapter: GPUAdapter) -> GPUDevice:
        """Asking for no limits gives the adapter's own."""
        return adapter.request_device_sync(required_features=sorted(self.features.keys() & adapter.features))

    def matrix_configs(self, adapter: GPUAdapter) -> tuple[MatrixConfig, ...]:
        return ()

    def largest_heap(self, adapter: GPUAdapter) -> int:
        """The bytes of the GPU's own memory, or 0 if it does not tell."""
        return 0

    def footprint(self, size: int) -> int:
        """Returns the bytes of the GPU's memory that a buffer of this size takes."""
        return size

    def is_thread_safe(self, device: GPUDevice) -> bool:
        return True

    def module_options(self, device: GPUDevice) -> object:
        """The C struct to chain to the source of each shader."""
        return self.api.ffi.NULL

    def create_module(self, device: object, descriptor: object, is_trusted: bool) -> object:
        """A trusted shader keeps to its buffers by itself."""
        return self.api.libf.wgpuDeviceCreateShaderModule(device, descriptor)

    def nanoseconds_a_tick(self, queue: object) -> float:
        return 1.0

    def fallible(self, function: Callable[..., object]) -> AbstractContextManager[Callable[..., object]]:
        """Wraps a C function that may meet a lost device. Each call of it needs a `with` block."""
        return nullcontext(function)

    @abstractmethod
    def poller(self, device: GPUDevice) -> Callable[[], object]:
        """A C function that runs the callbacks of finished work, and does not block."""


class Wgpu(Backend):
    name = package = "wgpu"
    _binding = "wgpu_native"
    max_unsubmitted = 256  # It never frees one.
    implied_extensions = ("subgroups",)

    def __init__(self, checked: bool) -> None:
        super().__init__(checked)
        self.features = {"shader-f16": "shader-f16", "shader-int64": "shader-int64", "subgroup": "subgroups"}
        self.features["timestamp-query"] = "timestamp-query"
        # Looking for OpenGL loads Mesa's LLVM globally, and torch's import of Triton then crashes.
        if self._helpers._the_instance is None:
            self._extras.set_instance_extras(backends=["Primary"])

    def create_module(self, device: object, descriptor: object, is_trusted: bool) -> object:
        if self.checked or not is_trusted:
            return super().create_module(device, descriptor, is_trusted)
        return self.api.libf.wgpuDeviceCreateShaderModuleTrusted(device, descriptor, _NO_CHECKS)

    def nanoseconds_a_tick(self, queue: object) -> float:
        return self.api.lib.wgpuQueueGetTimestampPeriod(queue)

    def fallible(self, function: Callable[..., object]) -> AbstractContextManager[Callable[..., object]]:
        # On Windows, Rust's abort raises no signal.
        return AbortTrap(function) if os.name == "posix" else nullcontext(function)

    def poller(self, device: GPUDevice) -> Callable[[], object]:
        return functools.partial(self.api.lib.wgpuDevicePoll, device._internal, False, self.api.ffi.NULL)


class Dawn(Backend):
    name = _binding = "dawn"
    package = "wgpudawn"

    def __init__(self, checked: bool) -> None:
        super().__init__(checked)
        names = ("shader-f16", "subgroups", "chromium-experimental-subgroup-matrix", "timestamp-query")
        self.features = dict(zip(names, names, strict=True))
        if self._helpers._the_instance is None:  # Else the program has set Dawn up its own way.
            toggles = ["allow_unsafe_apis", "vulkan_enable_f16_on_nvidia", "use_vulkan_memory_model"]
            self._extras.set_instance_extras(enable_toggles=toggles)

    def request_device(self, adapter: GPUAdapter) -> GPUDevice:
        features = sorted({*self.features, _LOCKING} & adapter.features)
        if importlib.import_module("wgpudawn._lib").dawn_version == dawn_chains.KNOWN_BUILD:
            self._teach(adapter)
            if self.api.lib.wgpuAdapterHasFeature(adapter._internal, dawn_chains.STRICT_MATH):
                features.append("strict")
        # Bounds checks cost the matrix-unit kernels much of their speed. Guard-word tests take their place.
        return self._extras.request_device_sync(
            adapter,
            required_features=features,
            enable_toggles=[] if self.checked else ["disable_robustness"],
            disable_toggles=["timestamp_quantization"],
        )

    def _teach(self, adapter: Any) -> None:
        """Our adapter gets a request that knows the cache and strict math. The package stays as it is."""
        request = type(adapter)._request_device_async
        names = vars(self.api) | {
            "new_toggles_struct": self._with_cache(),
            "enummap": {**self.api.enummap, "FeatureName.strict": dawn_chains.STRICT_MATH},
        }
        taught = FunctionType(request.__code__, names, argdefs=request.__defaults__)
        adapter._request_device_async = MethodType(taught, adapter)

    def _with_cache(self) -> Callable[..., object]:
        """wgpudawn chains only its toggles to a device's descriptor, so the cache goes in front of those."""
        ffi, toggles = self.api.ffi, self.api.new_toggles_struct
        self._cache = dawn_chains.ShaderCache(cache_folder() / "shaders")

        def chain(*args: object) -> object:
            first = ffi.cast("WGPUChainedStruct *", ctypes.addressof(self._cache.descriptor))
            first.next = toggles(*args)
            return first

        return chain

    def footprint(self, size: int) -> int:
        """Small buffers come from a buddy allocator, which hands out powers of two."""
        return 1 << (size - 1).bit_length() if size <= _LARGEST_BUDDY else size

    def is_thread_safe(self, device: GPUDevice) -> bool:
        return _LOCKING in device.features

    def module_options(self, device: GPUDevice) -> object:
        is_strict = self.api.lib.wgpuDeviceHasFeature(device._internal, dawn_chains.STRICT_MATH)
        address = ctypes.addressof(dawn_chains.STRICT_OPTIONS) if is_strict else 0
        return self.api.ffi.cast("WGPUChainedStruct *", address)

    def matrix_configs(self, adapter: GPUAdapter) -> tuple[MatrixConfig, ...]:
        configs = self._extras.get_adapter_properties(adapter).get("subgroup_matrix_configs", [])
        keys = "component_type", "result_component_type", "m", "n", "k"
        return tuple(MatrixConfig(*(config[key] for key in keys)) for config in configs)

    def largest_heap(self, adapter: GPUAdapter) -> int:
        heaps = self._extras.get_adapter_properties(adapter).get("memory_heaps", [])
        return max((heap["size"] for heap in heaps if "device-local" in heap["properties"]), default=0)

    def poller(self, device: GPUDevice) -> Callable[[], object]:
        return functools.partial(self.api.lib.wgpuInstanceProcessEvents, self._helpers.get_wgpu_instance())


BACKENDS: dict[str, type[Wgpu] | type[Dawn]] = {"dawn": Dawn, "wgpu": Wgpu}  # The first is preferred.
