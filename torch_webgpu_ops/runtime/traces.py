"""What `trace` collects."""

from collections import defaultdict
from dataclasses import dataclass


@dataclass(frozen=True)
class TracedCall:
    op: str
    variant: str | None  # It is None for a fallback.
    reason: str | None = None  # The reason for a fallback.
    sources: tuple[str, ...] = ()  # The ATen ops on the device whose work this kernel did.
    gpu_seconds: float | None = None  # Only a timed trace sets it.


class Trace(list[TracedCall]):
    def table(self) -> str:
        """Returns a table with a line for each kernel, the slowest first."""
        times = defaultdict(list)
        for call in self:
            times[f"{call.op} {call.variant or '(fallback)'}"].append(call.gpu_seconds or 0.0)
        total, width = sum(map(sum, times.values())), max(map(len, ["kernel", *times]))
        lines = [f"{'kernel':<{width}}  calls" + "     GPU ms  share" * bool(total)]
        for name, seconds in sorted(times.items(), key=lambda item: (-sum(item[1]), -len(item[1]))):
            spent = f"  {sum(seconds) * 1000:9.3f}  {sum(seconds) / total:5.0%}" if total else ""
            lines.append(f"{name:<{width}}  {len(seconds):5}{spent}")
        return "\n".join(lines)


class TimedTrace(Trace):
    __str__ = Trace.table
