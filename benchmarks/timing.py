"""How everything here is timed."""

import statistics
import time
from collections.abc import Callable

_BURST = 0.02  # Seconds of queued work, so that the wait at its end does not count.
_LONG = 1.5  # Seconds of calls after which another would say little more.


def clock(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def has_settled(times: list[float]) -> bool:
    """Whether warming up may end. The first call compiles, and the next four can still be slow."""
    later = times[1:]
    return sum(later) > 2 * _LONG or (len(later) >= 5 and later[-1] > 0.8 * min(later[:-1]))


def median_seconds(work: Callable[[], object], budget: float) -> float:
    """Of work that is warm: three calls or more, unless they are long."""
    times, start = [], time.perf_counter()
    while time.perf_counter() - start < (budget if len(times) >= 3 else _LONG):
        times.append(clock(work))
    return statistics.median(times)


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
