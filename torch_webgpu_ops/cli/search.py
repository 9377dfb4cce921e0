"""Changes one tunable at a time, and keeps a change that is right, and gains more than it loses."""

import contextlib
import functools
import json
import operator
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..errors import NoVariantError, ShaderError, WebGPUError
from ..gpu.context import current_gpu
from ..gpu.native import Handle
from ..planner.manifest.model import Manifest
from ..planner.profile import DeviceProfile, Tuning
from ..runtime.settings import trace
from .probes import Probe

_LEAST_GAIN, _MOST_LOSS = 1.03, 1.02  # Smaller differences may be noise.
_HOPELESS_LOSS = 1.5
_RUNS = 5
Tunables = Mapping[str, object]


@functools.lru_cache(maxsize=8)
def _profile_with(usual: DeviceProfile, name: str, digest: str, tunables: str) -> DeviceProfile:
    """Returns the same object each time, so that the programs made for it are found again."""
    return replace(usual, tunings={name: Tuning(digest, json.loads(tunables))})


@contextlib.contextmanager
def _with_tunables(manifest: Manifest, tunables: Tunables) -> Iterator[None]:
    gpu = current_gpu()
    usual = gpu.profile
    gpu.profile = _profile_with(usual, manifest.full_name, manifest.digest, json.dumps(tunables))
    try:
        yield
    finally:
        gpu.profile = usual


class Trial:
    """One workload. It is checked on other numbers than it is timed on, so that leftovers cannot pass."""

    def __init__(self, manifest: Manifest, checked: Probe, timed: Probe) -> None:
        self._manifest, self._probe = manifest, checked
        self._check, self._run = checked.on_device(), timed.on_device()
        with _with_tunables(manifest, {}):
            self._expected = [result.cpu() for result in self._check()]

    def work(self, tunables: Tunables) -> list[tuple[Handle, int, int]]:
        """Runs it, and returns its pipelines and grids. They are equal for tunables that do not affect it."""
        timer = current_gpu().timer
        with _with_tunables(self._manifest, tunables), trace(timed=True), timer.noting() as dispatches:
            self._run()
        return [(dispatch.pipeline, dispatch.x, dispatch.y) for dispatch in dispatches]

    def is_right(self, tunables: Tunables) -> bool:
        with _with_tunables(self._manifest, tunables):
            return self._probe.disagreement(self._check(), self._expected) is None

    def seconds(self, tunables: Tunables) -> float:
        with _with_tunables(self._manifest, tunables):
            self._run()  # Timing waits, and the GPU should not come to it from idling.
            return min(self._once() for _ in range(_RUNS))

    def _once(self) -> float:
        with trace(timed=True) as calls:
            self._run()
        return max(sum(call.gpu_seconds or 0 for call in calls), 1e-9)


@dataclass(frozen=True)
class Outcome:
    gain: float = 1.0  # The geometric mean over the calls that it changes.
    calls: int = 0
    fault: str | None = None


def compare(trials: Sequence[Trial], old: Tunables, new: Tunables, pulse: Callable[[], None]) -> Outcome:
    """`pulse` is called between workloads, and may raise to end the search."""
    before, after = list[float](), list[float]()
    for trial in trials:
        pulse()
        try:
            if trial.work(old) == trial.work(new):
                continue
            if not trial.is_right(new):
                return Outcome(fault="its result is wrong")
        except WebGPUError as fault:
            if current_gpu().native.loss:
                raise
            is_refused = isinstance(fault, NoVariantError | ShaderError)
            return Outcome(fault="it does not fit this device" if is_refused else str(fault))
        before.append(trial.seconds(old))
        after.append(trial.seconds(new))
        if after[-1] > _HOPELESS_LOSS * before[-1]:
            return Outcome()
    if not before:
        return Outcome()
    gains = list(map(operator.truediv, before, after))
    gain, in_all = statistics.geometric_mean(gains), sum(before) / sum(after)
    # A loss here can be larger on a call that is not timed, so all calls together must gain more than that.
    if min(gains) * max(_MOST_LOSS, in_all) < 1:
        return Outcome()
    return Outcome(gain, len(gains)) if gain >= _LEAST_GAIN else Outcome()
