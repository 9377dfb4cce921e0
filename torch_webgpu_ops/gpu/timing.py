"""How long work takes the GPU, and so how much of it one submit may hold."""

import time
from collections.abc import Iterator, Sequence

import torch

from .. import signals
from ..planner.templates.shader import Binding
from ..planner.templates.syntax import parse
from .native import COPY_SRC, QUERY_RESOLVE, STORAGE, Dispatch, Native, Stamps
from .staging import Staging
from .stream import CommandStream

_ARITHMETIC = """@compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {
  var sums = mat4x4f(vec4f(id.xyzx) * sink, sink, sink.yzwx, sink.zwxy);
  for (var step = 0u; step < 64u; step++) {
    sums = mat4x4f(sums[0] * sums[1] + sums[2], sums[1] * sums[2] + sums[3],
                   sums[2] * sums[3] + sums[0], sums[3] * sums[0] + sums[1]);
  }
  if (sums[0].x + sums[1].y < dot(sums[2], sums[3]) - 1.0) { sink = sums[0] + sums[1]; }
}"""
_OPERATIONS = 64 * 64 * 32  # The operations of one workgroup.
_LONG_ENOUGH = 0.004  # The seconds beside which a round trip hardly counts.
# A submit may hold what takes this long at the peak rate. At a quarter of that rate it takes 200 ms.
_SECONDS_AT_PEAK = 0.05
_CORE_RATE = 0.32e12  # A tenth under what 128 lanes at 2 GHz reach in this shader.


def budget_for(cores: int) -> float:
    return cores * _CORE_RATE * _SECONDS_AT_PEAK


def cores_for(budget: float) -> int:
    """Estimates the cores, rounded down to three binary digits so that noise seldom changes a plan."""
    cores = max(int(budget / budget_for(1)), 1)
    return cores >> (spare := max(cores.bit_length() - 3, 0)) << spare


class Timer:
    def __init__(self, native: Native, stream: CommandStream, staging: Staging, has_timestamps: bool) -> None:
        self._native, self._stream, self._staging = native, stream, staging
        self._stamps, self._noted = None, list[list[Dispatch]]()
        if has_timestamps:
            self._stamps = Stamps(native.create_stamps(), native.create_buffer(16, QUERY_RESOLVE | COPY_SRC))

    def seconds(self, dispatches: Sequence[Dispatch]) -> float:
        """Runs the dispatches and returns their time. Without timestamp queries it includes a round trip."""
        for noted in self._noted:
            noted += dispatches
        if self._stamps is None:
            return self._by_the_clock(dispatches)
        self._stream.submit(self._native.encode((), timed=(dispatches, self._stamps)))
        ticks = torch.empty(2, dtype=torch.int64, device="cpu")
        self._staging.download([(self._stamps.buffer, 0, ticks)])
        start, end = ticks.tolist()
        return max(end - start, 0) * self._native.seconds_a_tick()

    @signals.contextmanager
    def noting(self) -> Iterator[list[Dispatch]]:
        """Collects the dispatches that are timed."""
        self._noted.append([])
        try:
            yield self._noted[-1]
        finally:
            self._noted.pop()

    def _by_the_clock(self, dispatches: Sequence[Dispatch]) -> float:
        self._staging.wait_idle()
        start = time.perf_counter()
        self._stream.enqueue(dispatches)
        self._staging.wait_idle()
        return time.perf_counter() - start

    def measure_budget(self) -> float:
        """Returns how many operations one submit may hold.

        A delay can only lower a rate, so the best one counts, and two long runs end the search. Timestamps
        tell a long run from one that waited for another program. Wrong ones could give too high a rate, so
        the rate comes from the clock.
        """
        native = self._native
        shader = parse(_ARITHMETIC, (Binding("sink", "Storage", "vec4f"),))
        pipeline = native.create_pipeline(shader, is_trusted=True)  # Wgpu's checks would halve its rate.
        group = native.create_bind_group(pipeline, [(native.create_buffer(16, STORAGE), 0, 16)])
        side, rate, was_long = 4, 0.0, False
        for _ in range(24):
            start = time.perf_counter()
            worked = self.seconds([Dispatch(pipeline.handle, group, (), side, side, 1)])
            waited = time.perf_counter() - start
            operations = side * side * _OPERATIONS
            rate = max(rate, operations / waited)
            is_long = worked > _LONG_ENOUGH or operations > rate * _SECONDS_AT_PEAK
            if is_long and was_long:
                break
            side, was_long = side if is_long else 2 * side, is_long
        return rate * _SECONDS_AT_PEAK
