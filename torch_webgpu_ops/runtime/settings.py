"""`options` and `trace`: settings that hold for a block of code, on its thread."""

import os
import re
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import torch

from .. import signals
from ..errors import InvalidArgumentError
from ..planner.manifest.catalog import BUILTIN, Catalog, open_catalog
from ..torch_private import is_profiling
from .traces import TimedTrace, Trace, TracedCall

_POLICIES = ("warn", "allow", "error")
PROFILER = SimpleNamespace(wants_gpu_time=False)  # It is about torch's profiler, the last that started.
TIMED_MARK = re.compile(r"(?P<kernel>webgpu::.*\]) (?P<microseconds>[\d.]+) us on the GPU")


@dataclass(frozen=True)
class Settings:
    fallback: str | None = None
    variant: str | None = None
    catalog: Catalog = BUILTIN
    traces: tuple[list[TracedCall], ...] = ()
    has_timed_trace: bool = False

    @property
    def is_timed(self) -> bool:
        return self.has_timed_trace or (PROFILER.wants_gpu_time and bool(is_profiling()))

    @property
    def fallback_policy(self) -> str:
        name = "TORCH_WEBGPU_FALLBACK"
        return self.fallback or _policy(name, os.environ.get(name) or "warn")

    def announce(self, calls: Sequence[TracedCall]) -> None:
        """Tells the traces and the profiler of calls whose work has only been queued."""
        for collected in self.traces:
            collected += calls
        if is_profiling():
            _mark(calls)


@signals.uninterrupted
def _mark(calls: Sequence[TracedCall]) -> None:
    for call in calls:
        spent = "" if call.gpu_seconds is None else f" {call.gpu_seconds * 1e6:.3f} us on the GPU"
        with torch.profiler.record_function(f"webgpu::{call.op}[{call.variant or 'fallback'}]{spent}"):
            pass


_current = ContextVar("settings", default=Settings())  # noqa: B039 (it is frozen)
current_settings = _current.get


def _policy(name: str, value: object) -> str:
    policy = str(value).strip().lower()
    if policy not in _POLICIES:
        raise InvalidArgumentError(f"{name} is {value!r}; expected 'warn', 'allow' or 'error'")
    return policy


@signals.contextmanager
def using(settings: Settings) -> Iterator[None]:
    token = _current.set(settings)
    try:
        # Autograd's own threads would not see the settings.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _current.reset(token)


@signals.contextmanager
def options(
    *, fallback: str | None = None, variant: str | None = None, specs: str | os.PathLike[str] | None = None
) -> Iterator[None]:
    """Change how ops run inside the block. What is not given stays as it is.

    fallback: what to do when no kernel takes a call: "warn", "allow" or "error".
    variant: the id of the one variant to use.
    specs: a folder of manifests that replace ours of the same domain and name.
    """
    outer = current_settings()
    inner = replace(
        outer,
        fallback=outer.fallback if fallback is None else _policy("options: fallback", fallback),
        variant=outer.variant if variant is None else variant,
        catalog=outer.catalog if specs is None else open_catalog(Path(specs).expanduser()),
    )
    with using(inner):
        yield


@signals.contextmanager
def trace(*, timed: bool = False) -> Iterator[Trace]:
    """Collect the calls made inside the block. Each has `.op`, `.variant` and `.reason`.

    timed: each kernel is waited for, and its call has `.gpu_seconds`. Printing the list then gives a table.
    """
    calls, outer = TimedTrace() if timed else Trace(), current_settings()
    with using(replace(outer, traces=(*outer.traces, calls), has_timed_trace=timed or outer.has_timed_trace)):
        yield calls
