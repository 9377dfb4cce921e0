"""Finds the adapters and picks one."""

import contextlib
import importlib.util
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ..errors import NoAdapterError, WebGPUError
from ..planner.profile import DeviceProfile
from ..signals import uninterrupted
from .backends import BACKENDS, Backend, GPUAdapter
from .budget import UnknownMemoryError, memory_budget
from .native import safe_uniforms, subgroup_sizes

_KIND_ORDER = {"DiscreteGPU": 0, "IntegratedGPU": 1, "CPU": 3}
_APIS = ("Metal", "Vulkan", "D3D12")  # The first is preferred. OpenGL gets integer arithmetic wrong.
_LOAD_FAULTS = (ImportError, OSError, RuntimeError)
_NO = ("", "0", "false", "no", "off")
_VENDORS = {0x1002: "amd", 0x106B: "apple", 0x8086: "intel", 0x10DE: "nvidia"}
DRIVER_ADVICE = (
    "install your GPU's driver; on Linux that is a Vulkan driver, such as the package mesa-vulkan-drivers, "
    "which also runs without a GPU"
)


@dataclass(frozen=True)
class AdapterInfo:
    name: str
    backend: str  # "wgpu" or "dawn"
    api: str  # "Vulkan", "Metal" or "D3D12"
    is_software: bool
    features: frozenset[str]
    limits: Mapping[str, int]
    budget: int | None = None  # The bytes that this process may take, if they are known.

    @property
    def total_memory(self) -> int:
        if self.budget is None:
            raise UnknownMemoryError
        return self.budget

    def __str__(self) -> str:
        return f"{self.name} ({self.api} through {self.backend}{', software' if self.is_software else ''})"


@dataclass(frozen=True)
class Adapter:
    backend: Backend
    handle: GPUAdapter
    info: AdapterInfo

    def profile(self) -> DeviceProfile:
        sizes = subgroup_sizes(self.backend, self.handle) if "subgroups" in self.info.features else None
        vendor = _VENDORS.get(self.handle.info["vendor_id"], "")
        configs = self.backend.matrix_configs(self.handle)
        return DeviceProfile(self.info.features, self.info.limits, sizes, configs, vendor)

    @property
    def model(self) -> tuple[int, int]:
        return self.handle.info["vendor_id"], self.handle.info["device_id"]

    @property
    def driver(self) -> str:
        return " ".join(str(self.handle.info[key]) for key in ("vendor", "description")).strip()


def _describe(backend: Backend, handle: GPUAdapter) -> AdapterInfo:
    limits = {re.sub("-(.)", lambda dash: dash[1].upper(), name): v for name, v in handle.limits.items()}
    # Kernels count elements in 32 bits, and an element may be one byte.
    limits["maxStorageBufferBindingSize"] = min(limits["maxStorageBufferBindingSize"], 2**31)
    if safe := safe_uniforms(handle):
        limits["maxStorageBuffersPerShaderStage"] -= limits["maxUniformBuffersPerShaderStage"] - safe
    return AdapterInfo(
        name=handle.info["device"],
        backend=backend.name,
        api=handle.info["backend_type"],
        is_software=handle.info["adapter_type"] == "CPU",
        features=frozenset(ours for theirs, ours in backend.features.items() if theirs in handle.features),
        limits=limits,
        budget=memory_budget(backend, handle),
    )


def _backend_names() -> list[str]:
    installed = [name for name, backend in BACKENDS.items() if importlib.util.find_spec(backend.package)]
    wanted = os.environ.get("TORCH_WEBGPU_BACKEND", "").strip().lower()
    if wanted and wanted not in BACKENDS:
        raise WebGPUError(f"TORCH_WEBGPU_BACKEND is {wanted!r}; expected 'wgpu' or 'dawn'")
    if wanted and wanted not in installed:
        raise WebGPUError(f"TORCH_WEBGPU_BACKEND is {wanted!r}: pip install {BACKENDS[wanted].package}")
    return [wanted] if wanted else installed


def _rank(adapter: Adapter) -> tuple[int, ...]:
    kind = _KIND_ORDER.get(adapter.handle.info["adapter_type"], 2)
    return kind, list(BACKENDS).index(adapter.backend.name), _APIS.index(adapter.info.api)


def name_runtime_folder() -> None:
    if sys.platform == "linux":
        os.environ.setdefault("XDG_RUNTIME_DIR", tempfile.gettempdir())  # Mesa complains without one.


@uninterrupted
def _adapters_of(name: str) -> list[Adapter]:
    """Loads a back end, and lists its adapters of every API that we use."""
    name_runtime_folder()
    backend = BACKENDS[name](os.environ.get("TORCH_WEBGPU_CHECKED", "").strip().lower() not in _NO)
    handles = backend.module.gpu.enumerate_adapters_sync()
    usable = (handle for handle in handles if handle.info["backend_type"] in _APIS)
    return [Adapter(backend, handle, _describe(backend, handle)) for handle in usable]


def _find_adapters() -> list[Adapter]:
    """Lists the adapters, best first. Raises NoAdapterError if there is none."""
    adapters, failures = list[Adapter](), ""
    for name in _backend_names():
        try:
            adapters += _adapters_of(name)
        except WebGPUError:
            raise
        except _LOAD_FAULTS as fault:
            failures += f"; {name} did not load: {fault}"
        if any(adapter.handle.info["adapter_type"] == "DiscreteGPU" for adapter in adapters):
            break  # No later back end could rank higher, and loading wgpu takes half a second.
    if not adapters:
        raise NoAdapterError(f"no WebGPU adapter was found (OpenGL is not used): {DRIVER_ADVICE}{failures}")
    return sorted(adapters, key=_rank)


def _one_for_each_gpu(adapters: list[Adapter]) -> list[Adapter]:
    """An index should count GPUs, so one back end's view is enough, and of each model one API's."""
    listed = [adapter for adapter in adapters if adapter.backend is adapters[0].backend]
    best_api = {adapter.model: adapter.info.api for adapter in reversed(listed)}
    return [adapter for adapter in listed if adapter.info.api == best_api[adapter.model]]


def list_adapters() -> list[Adapter]:
    """The usable adapters, best first."""
    return _one_for_each_gpu(_find_adapters())


def adapters_to_try() -> Iterator[Adapter]:
    """Yields the chosen adapter. Unless the user named it, other ways to it and other real GPUs follow."""
    adapters = _find_adapters()
    yield (chosen := choose_adapter(_one_for_each_gpu(adapters)))
    if not os.environ.get("TORCH_WEBGPU_ADAPTER", "").strip():
        for name in set(_backend_names()) - {adapter.info.backend for adapter in adapters}:
            with contextlib.suppress(*_LOAD_FAULTS):
                adapters += _adapters_of(name)
        others = (adapter for adapter in sorted(adapters, key=_rank) if adapter is not chosen)
        yield from (other for other in others if other.info.is_software == chosen.info.is_software)


def choose_adapter(adapters: list[Adapter]) -> Adapter:
    wanted = os.environ.get("TORCH_WEBGPU_ADAPTER", "").strip()
    if wanted.isdecimal() and int(wanted) < len(adapters):
        return adapters[int(wanted)]
    is_index = wanted.isdecimal() and len(wanted) < 3  # "4090" is part of a name.
    for adapter in adapters:
        if not is_index and wanted.lower() in adapter.info.name.lower():
            return adapter
    choices = "; ".join(f"{index}: {adapter.info}" for index, adapter in enumerate(adapters))
    raise WebGPUError(f"TORCH_WEBGPU_ADAPTER is {wanted!r}, which matches none of: {choices}")
