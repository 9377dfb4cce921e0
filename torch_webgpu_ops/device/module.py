"""What users see as `torch.webgpu`, and what torch asks of a device's module."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterable

import torch
from torch import OutOfMemoryError as OutOfMemoryError
from torch.types import Device

from ..errors import DeviceError, InvalidArgumentError, NoAdapterError
from ..gpu import context
from ..gpu.adapter import AdapterInfo
from ..gpu.context import current_gpu, started_gpu
from ..lowering.aten.pointwise.random import GENERATOR
from ..lowering.recorder import require_first_device
from . import amp as amp
from .streams import Event as Event
from .streams import Stream


def synchronize(device: Device = None) -> None:
    """Waits for all queued work. Raises if a kernel met an index out of range."""
    context.synchronize()


def empty_cache() -> None:
    """Gives back the buffers that no tensor uses."""
    if gpu := started_gpu():
        with gpu.lock:
            gpu.pool.empty()


def _pool_bytes(counter: str) -> int:
    if (gpu := started_gpu()) is None:
        return 0
    with gpu.lock:
        gpu.spares.clear()
        gpu.pool.collect()
        return int(getattr(gpu.pool, counter))


def memory_allocated(device: Device = None) -> int:
    """The bytes in the buffers of live tensors and compiled programs."""
    return _pool_bytes("lent_bytes")


def memory_reserved(device: Device = None) -> int:
    """The bytes of `memory_allocated`, of the buffers that are kept for reuse, and of their padding."""
    return _pool_bytes("taken_bytes")


def max_memory_allocated(device: Device = None) -> int:
    return _pool_bytes("peak_bytes")


def max_memory_reserved(device: Device = None) -> int:
    return _pool_bytes("peak_reserved_bytes")


def reset_peak_memory_stats(device: Device = None) -> None:
    if gpu := started_gpu():
        gpu.pool.peak_bytes, gpu.pool.peak_reserved_bytes = memory_allocated(), memory_reserved()


reset_max_memory_allocated = reset_peak_memory_stats


def memory_stats(device: Device = None) -> dict[str, int]:
    """Returns those of CUDA's statistics that the pool has, under CUDA's names."""
    used = memory_allocated(), max_memory_allocated()
    kinds = {"active": used, "allocated": used, "reserved": (memory_reserved(), max_memory_reserved())}
    return OrderedDict(
        (f"{kind}_bytes.all.{when}", nbytes)
        for kind, sizes in kinds.items()
        for when, nbytes in zip(("current", "peak"), sizes, strict=True)
    )


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    return "\n".join(f"{name:<28}{nbytes / 2**20:12,.1f} MiB" for name, nbytes in memory_stats().items())


def reset_accumulated_memory_stats(device: Device = None) -> None:
    """No statistic accumulates."""


def ipc_collect() -> None:
    """No buffer is shared with another process."""


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    """Keeps the allocator to that share of the budget."""
    if not 0 <= fraction <= 1:
        raise InvalidArgumentError(
            f"set_per_process_memory_fraction: fraction is {fraction}; expected 0 to 1"
        )
    current_gpu().pool.budget = int(fraction * current_gpu().info.total_memory)


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """Returns the free bytes and the budget. As on CUDA, buffers that are kept for reuse are not free."""
    total = current_gpu().info.total_memory
    return total - memory_reserved(), total


def get_device_properties(device: Device = None) -> AdapterInfo:
    """Returns `wg.adapter_info()`, whose `total_memory` is the budget."""
    return current_gpu().info


def get_device_name(device: Device = None) -> str:
    return current_gpu().info.name


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def is_available() -> bool:
    """Whether there is an adapter, a software one included. Asking starts it."""
    try:
        return current_gpu() is not None
    except (NoAdapterError, DeviceError):
        return False


def init() -> None:
    current_gpu()


def is_initialized() -> bool:
    return started_gpu() is not None


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


class device(contextlib.nullcontext[None]):
    def __init__(self, device: object) -> None:
        super().__init__()
        self.idx = 0


device_of = device


def set_device(device: torch.device | str | int) -> None:
    require_first_device(torch.device("webgpu", device) if isinstance(device, int) else torch.device(device))


def current_stream(device: Device = None) -> Stream:
    return Stream()


def set_stream(stream: Stream | None) -> None:
    """Every stream is the one queue."""


def is_current_stream_capturing() -> bool:
    return False


def stream(stream: Stream | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def manual_seed(seed: int) -> None:
    """Seeds the device's generator alone. `torch.manual_seed` seeds it too."""
    GENERATOR.manual_seed(int(seed))


def seed() -> None:
    GENERATOR.seed()


manual_seed_all, seed_all = manual_seed, seed
initial_seed, default_stream = GENERATOR.initial_seed, current_stream
_initialized = True  # Without it, a checkpoint would not repeat its dropout when it recomputes.


def _is_in_bad_fork() -> bool:
    return False


def get_rng_state(device: Device = None) -> torch.Tensor:
    return GENERATOR.get_state()


def set_rng_state(state: torch.Tensor, device: Device = None) -> None:
    GENERATOR.set_state(state.cpu())


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    """A list that was saved with several GPUs gives the first one's state."""
    for state in list(new_states)[:1]:
        set_rng_state(state)
