"""What `trace` collects."""

from collections import defaultdict
from dataclasses import dataclass


@dataclass(frozen=True)
class TracedCall:
    op: str
    variant: str | None  # None for a fallback.
    reason: str | None = None  # Why it fell back.
    sources: tuple[str, ...] = ()  # On the device: the ATen ops that this kernel did the work of.
    gpu_seconds: float | None = None  # In a timed trace.


class Trace(list[TracedCall]):
    def table(self) -> str:
        """A line for each kernel, the slowest first."""
        times = defaultdict(list)
        for call in self:
            times[f"{call.op} {call.variant or '(fallback)'}"].append(call.gpu_seconds or 0.0)
        total, width = sum(map(sum, times.values())), max(map(len, ["kernel", *times]))
        lines = [f"{'kernel':<{width}}  calls" + "     GPU ms  share" * bool(total)]
        for name, own in sorted(times.items(), key=lambda item: (-sum(item[1]), -len(item[1]))):
            spent = f"  {sum(own) * 1000:9.3f}  {sum(own) / total:5.0%}" if total else ""
            lines.append(f"{name:<{width}}  {len(own):5}{spent}")
        return "\n".join(lines)


class TimedTrace(Trace):
    __str__ = Trace.table
