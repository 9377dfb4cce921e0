"""What users see as `torch.webgpu`, and what torch asks of a device's module."""

import contextlib
from typing import Any

import torch

from ..gpu import context
from ..gpu.context import started_gpu


def synchronize(device: Any = None) -> None:
    """Wait for all queued work. Raises if a kernel met an index out of range."""
    context.synchronize()


def empty_cache() -> None:
    """Give back the buffers that no tensor uses."""
    if gpu := started_gpu():
        with gpu.lock:
            gpu.pool.empty()


def _pool_bytes(counter: str) -> int:
    gpu = started_gpu()
    if gpu is None:
        return 0
    with gpu.lock:
        gpu.spares.clear()
        gpu.pool.collect()
        return int(getattr(gpu.pool, counter))


def memory_allocated(device: Any = None) -> int:
    """The bytes in the buffers of live tensors and compiled programs."""
    return _pool_bytes("lent_bytes")


def memory_reserved(device: Any = None) -> int:
    """`memory_allocated`, and the buffers kept for reuse."""
    return _pool_bytes("reserved_bytes")


def max_memory_allocated(device: Any = None) -> int:
    return _pool_bytes("peak_bytes")


def reset_peak_memory_stats(device: Any = None) -> None:
    if gpu := started_gpu():
        gpu.pool.peak_bytes = memory_allocated()


def is_available() -> bool:
    """Always false, or DataLoader would try to pin memory through this device."""
    return False


def is_initialized() -> bool:
    return started_gpu() is not None


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def device(index: Any) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


# Random numbers are keyed by the CPU's generator, which torch seeds and saves itself.
def manual_seed_all(seed: int) -> None:
    pass


def _is_in_bad_fork() -> bool:
    return False


def get_rng_state(device: Any = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(state: torch.Tensor, device: Any = None) -> None:
    torch.set_rng_state(state)
