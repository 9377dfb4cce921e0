"""`options` and `trace`: settings that hold for a block of code, on its thread."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from .. import signals
from ..errors import InvalidArgumentError
from ..planner.manifest.catalog import BUILTIN, Catalog, open_catalog
from ..torch_private import is_profiling
from .traces import TimedTrace, Trace, TracedCall

_POLICIES = ("warn", "allow", "error")
_UNNAMED = contextlib.nullcontext()


@dataclass(frozen=True)
class Settings:
    fallback: str | None = None
    variant: str | None = None
    catalog: Catalog = BUILTIN
    traces: tuple[list[TracedCall], ...] = ()
    is_timed: bool = False

    @property
    def fallback_policy(self) -> str:
        name = "TORCH_WEBGPU_FALLBACK"
        return self.fallback or _policy(name, os.environ.get(name) or "warn")

    def announce(self, calls: Iterable[TracedCall]) -> None:
        """Tells the traces and the profiler of calls whose work has only been queued."""
        for call in calls if self.traces or is_profiling() else ():
            with named_in_profiler(call):
                self.record([call])

    def record(self, calls: Sequence[TracedCall]) -> None:
        for collected in self.traces:
            collected += calls


def named_in_profiler(*calls: TracedCall) -> contextlib.AbstractContextManager[object]:
    return _named(calls) if is_profiling() else _UNNAMED


@signals.contextmanager
def _named(calls: Iterable[TracedCall]) -> Iterator[None]:
    with contextlib.ExitStack() as named:
        for call in calls:
            name = f"webgpu::{call.op}[{call.variant or 'fallback'}]"
            named.enter_context(torch.profiler.record_function(name))
        yield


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
    with using(replace(outer, traces=(*outer.traces, calls), is_timed=timed or outer.is_timed)):
        yield calls
