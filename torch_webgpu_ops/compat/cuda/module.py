"""`torch.cuda` answers for this device, and what needs real CUDA looks absent."""

import contextlib
import functools
import os
import traceback
import uuid
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from torch.types import Device

from ...device import module as webgpu
from ...errors import WebGPUError
from ...gpu.context import current_gpu
from ..table import around, replaces

_AS_OURS = """
    Event Stream current_device current_stream default_stream device device_of empty_cache get_device_name
    get_rng_state get_rng_state_all init initial_seed ipc_collect is_bf16_supported
    is_current_stream_capturing is_initialized manual_seed manual_seed_all max_memory_allocated
    max_memory_reserved mem_get_info memory_allocated memory_reserved memory_stats memory_summary
    reset_accumulated_memory_stats reset_max_memory_allocated reset_peak_memory_stats seed seed_all set_device
    set_per_process_memory_fraction set_rng_state set_rng_state_all set_stream stream synchronize
""".split()
_REFUSED = """
    CUDAGraph.__new__ graph.__init__ graph_pool_handle make_graphed_callables cudart current_blas_handle
    utilization temperature power_draw clock_rate memory_snapshot
""".split()
_CUDA_PACKAGES = "triton flash_attn flash_attn_interface flashinfer xformers sageattention".split()
# Programs read from it that float16 pays off, and that FlashAttention and float8 products are out of reach.
_CAPABILITY = 7, 5


def _is_available() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    return not is_hidden and webgpu.is_available()


class _Properties(SimpleNamespace):
    @property
    def total_memory(self) -> int:
        return webgpu.get_device_properties().total_memory


def _properties(device: Device = None) -> _Properties:
    name, (major, minor) = webgpu.get_device_name(), _CAPABILITY
    sizes = {"multi_processor_count": current_gpu().profile.cores, "warp_size": 32}
    return _Properties(
        name=name, major=major, minor=minor, uuid=uuid.uuid5(uuid.NAMESPACE_OID, name), **sizes
    )


@replaces("torch:cuda", reason="It would ask CUDA's driver.")
def cuda_module(cuda: ModuleType) -> ModuleType:
    answers = {name: getattr(webgpu, name) for name in _AS_OURS} | {
        "is_available": _is_available,
        "device_count": lambda: int(_is_available()),
        "get_device_properties": _properties,
        "get_device_capability": lambda device=None: _CAPABILITY,
        "get_arch_list": list,
        "get_allocator_backend": lambda: "native",
        "memory_cached": webgpu.memory_reserved,
        "max_memory_cached": webgpu.max_memory_reserved,
    }
    for holder in (cuda, cuda.memory, cuda.random, cuda.streams, cuda.graphs):
        vars(holder).update({name: answer for name, answer in answers.items() if name in vars(holder)})
    return cuda


@replaces("torch.cuda:nvtx", reason="Its marks are for NVIDIA's profilers, and raise without their library.")
def cuda_marks(nvtx: ModuleType) -> ModuleType:
    vars(nvtx).update(
        dict.fromkeys(["mark", "range_push", "range_pop", "range_start", "range_end"], lambda *_: 0)
    )
    vars(nvtx)["range"] = contextlib.contextmanager(lambda *args, **kwargs: (yield))
    return nvtx


def _refuse(what: str, *args: object, **kwargs: object) -> NoReturn:
    raise WebGPUError(f"{what} needs real CUDA, which torch-webgpu run does not give; turn off its use")


@replaces(*(f"torch.cuda:{name}" for name in _REFUSED), reason="A call that needs real CUDA must say so.")
def cuda_refusals(theirs: Any) -> object:
    name = f"torch.cuda.{theirs.__qualname__.partition('.')[0]}"
    return functools.wraps(theirs)(lambda *args, **kwargs: _refuse(name))


@around("torch.cuda:_lazy_init", reason="Any other way to CUDA would start a real one, or blame the build.")
def cuda_start(_: object) -> NoReturn:
    caller = traceback.extract_stack(limit=3)[0]
    _refuse(f"the call in {caller.name}, at {caller.filename}:{caller.lineno},")


@replaces("torch.version:cuda", reason="Programs take a version for a sign of NVIDIA's libraries.")
def cuda_version(_: str | None) -> None:
    return None


@around(
    "torch.backends.cudnn:m.is_available",
    "torch.backends.cuda:is_flash_attention_available",
    "torch.distributed:is_nccl_available",
    reason="A build of torch for CUDA would offer libraries that cannot run.",
)
def cuda_libraries(_: object) -> bool:
    return False


@replaces("sys:modules", reason="Packages of CUDA kernels would be taken up if they could be imported.")
def cuda_packages(modules: dict[str, object]) -> dict[str, object]:
    modules |= {name: None for name in _CUDA_PACKAGES if name not in modules}
    return modules
