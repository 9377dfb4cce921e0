"""How everything here is timed."""

import statistics
import time
from collections.abc import Callable

_BUDGET = 0.25  # Seconds for one figure, unless three runs take longer.
_BURST = 0.02  # Seconds of queued work, so that the wait at its end does not count.


def _clock(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def median_seconds(work: Callable[[], object], budget: float = _BUDGET) -> float:
    work()
    runs = min(max(int(budget / _clock(work)), 3), 300)
    return statistics.median(_clock(work) for _ in range(runs))


def queued_seconds(enqueue: Callable[[], object], wait: Callable[[], object]) -> float:
    """The time of one call among many that are queued back to back."""

    def burst(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            enqueue()
        wait()
        return (time.perf_counter() - start) / calls

    burst(1)
    calls = 2
    for _ in range(2):  # The first estimate is mostly the wait.
        calls = min(max(int(_BURST / burst(calls)), 2), 2000)
    return statistics.median(burst(calls) for _ in range(5))
