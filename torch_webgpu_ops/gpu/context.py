"""The process's one GPU, started on first use."""

import atexit
import contextlib
import ctypes
import math
import os
import threading
import warnings
from dataclasses import replace

from ..errors import DeviceError, NoAdapterError
from .adapter import Adapter, adapters_to_try
from .faults import Faults
from .kernels import Kernels
from .native import Native
from .paging import Pager
from .pool import Pool
from .spares import Spares
from .staging import Staging
from .stream import CommandStream
from .timing import Timer, budget_for, cores_for
from .tuning import load_tunings, steady_cores
from .uniforms import Uniforms

_IDLE_LIMIT = 1 << 30
_SOFTWARE_IDLE_LIMIT = 64 << 20  # A software adapter's buffers are host memory.
_LEAST_BUDGET = 4e9  # What the slowest GPUs do in 200 ms. A busy GPU must not pass for a slower one.
_EXIT_PATIENCE = 2  # The seconds to wait for a daemon thread that holds the GPU.


class Gpu:
    """Hold `lock` while using any of the parts."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter, self.info = adapter, adapter.info
        disabled = frozenset(os.environ.get("TORCH_WEBGPU_DISABLE", "").replace(",", " ").split())
        self.profile = replace(adapter.profile(), tunings=load_tunings(adapter), disabled=disabled)
        self.lock = threading.RLock()
        try:
            self.native = Native(adapter.backend, adapter.handle, _give_up)
        except RuntimeError as fault:
            raise NoAdapterError(f"{adapter.info} did not start: {fault}") from None
        uniforms = Uniforms(self.native)
        self.stream = CommandStream(self.native, uniforms)
        self.kernels = Kernels(self.native, uniforms, self.info.limits)
        self.staging = Staging(self.native, self.stream)
        self.faults = Faults(self.native, self.staging)
        self.spares = Spares()
        idle_limit = _SOFTWARE_IDLE_LIMIT if self.info.is_software else _IDLE_LIMIT
        largest, budget = self.info.limits["maxBufferSize"], self.info.budget or math.inf
        self.pool = Pool(self.native, self.staging, largest, budget, idle_limit, self._let_go_of_buffers)
        self.pager = Pager(self.pool, self.staging)
        self.timer = Timer(self.native, self.stream, self.staging, "timestamp-query" in self.info.features)
        self.stream.budget = max(self.timer.measure_budget(), 0 if self.info.is_software else _LEAST_BUDGET)
        if not self.info.is_software:
            measured = cores_for(self.stream.budget)
            cores = steady_cores(adapter, measured, lambda: cores_for(self.timer.measure_budget()))
            self.profile = replace(self.profile, cores=cores)
            if cores > measured:  # The GPU was busy or asleep just now.
                self.stream.budget = budget_for(cores)

    def synchronize(self) -> None:
        with self.lock:
            self.faults.download([])

    def _let_go_of_buffers(self) -> None:
        self.spares.clear()
        self.kernels.forget_buffers()


_gpu: Gpu | None = None
_absence: str | None = None
_loss: str | None = None
_start_lock = threading.Lock()


def current_gpu() -> Gpu:
    """Raises NoAdapterError if this process cannot have one, and DeviceError if it has lost it."""
    return _gpu or _start()


def started_gpu() -> Gpu | None:
    return _gpu


def synchronize() -> None:
    """Wait for all queued work. Raises if a kernel met an index out of range."""
    if _gpu or _loss:
        current_gpu().synchronize()


def raise_pending_faults() -> None:
    """Synchronizes, but only if a kernel of this thread has checked its data since the last read."""
    if (gpu := _gpu) and gpu.faults.is_pending():
        gpu.synchronize()


def _give_up(loss: str) -> None:
    global _gpu, _loss
    _gpu, _loss = None, loss


def _first_that_starts() -> Gpu:
    failures: list[str] = []
    for adapter in adapters_to_try():
        try:
            gpu = Gpu(adapter)
        except NoAdapterError as fault:
            failures.append(str(fault))
            continue
        if failures:
            warnings.warn(f"{failures[0]}; {gpu.info} takes its place", stacklevel=3)
        return gpu
    raise NoAdapterError("; ".join(failures))


def _start() -> Gpu:
    global _gpu, _absence
    with _start_lock:
        if _absence is not None:
            raise NoAdapterError(_absence)
        if _loss is not None:
            raise DeviceError(_loss)
        if _gpu is None:
            try:
                _gpu = _first_that_starts()
            except NoAdapterError as fault:
                _absence = str(fault)
                raise
            # Tearing a device down can hang, in a forked child or with work queued. The system does it.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(_gpu))
            if _gpu.info.is_software:
                warnings.warn(f"{_gpu.info.name} is a software adapter: correct, but slow", stacklevel=2)
        return _gpu


@atexit.register
def _wait_before_exit() -> None:
    """A driver that is still at work while its libraries unload crashes the process."""
    if (gpu := _gpu) and gpu.lock.acquire(timeout=_EXIT_PATIENCE):
        try:
            with contextlib.suppress(DeviceError):
                gpu.staging.wait_idle()
        finally:
            gpu.lock.release()


def _disown_after_fork() -> None:
    global _gpu, _absence, _start_lock
    if _gpu is not None or _start_lock.locked():
        _gpu, _start_lock = None, threading.Lock()
        _absence = "the GPU cannot be used in a forked process; use the 'spawn' start method"


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
