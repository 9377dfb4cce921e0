"""Gives torch's profiler the GPU time of our kernels. It takes a device's events only from C++.

So it records the host alone. Each kernel leaves a mark whose name holds its time, and that is read back.
"""

from typing import Any

from ..device.storage import NAME, is_ours
from ..runtime.settings import PROFILER, TIMED_MARK
from .table import Theirs, around


@around("torch.autograd.profiler:profile.__init__", reason="It would look for this device's tracer in C++.")
def profiler_device(theirs: Theirs[None], profile: Any, *args: object, **options: object) -> None:
    if not is_ours(options.get("use_device")):
        return theirs(profile, *args, **options)
    theirs(profile, *args, **options | {"use_device": None, "use_cpu": True})
    profile.use_device = NAME


@around("torch.autograd.profiler:profile._start_trace", reason="Kernels are timed only on request.")
def profiler_start(theirs: Theirs[None], profile: Any) -> None:
    PROFILER.wants_gpu_time = profile.use_device == NAME
    theirs(profile)


@around("torch.autograd.profiler:profile._parse_kineto_results", reason="It cannot read our kernels' marks.")
def profiler_results(theirs: Theirs[list[Any]], *args: object, **kwargs: object) -> list[Any]:
    events = theirs(*args, **kwargs)
    for event in events:
        if mark := TIMED_MARK.fullmatch(event.name):
            event.name, event.is_legacy = mark["kernel"], True  # The table's total counts only such events.
            event.append_kernel(event.name, 0, float(mark["microseconds"]))
    return events
