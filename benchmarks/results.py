"""The figures of a run, as they are saved, loaded and merged."""

import json
import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .contenders import Machine


@dataclass(frozen=True)
class Figures:
    """What one contender did with one row, in one mode."""

    table: str
    row: str
    contender: str
    mode: str
    seconds: float | None = None
    error: float | None = None
    fault: str | None = None  # Why the result is wrong, or why there is none.
    is_inexact: bool = False  # A peer's op that misses the bound which ours must meet.
    first_seconds: float | None = None
    peak_bytes: int | None = None
    fallbacks: dict[str, int] = field(default_factory=dict)  # By op, in one call.
    submits: int | None = None
    budget: str | None = None
    reserved_bytes: int | None = None  # Under a budget: the peak, with idle buffers.
    uploaded_bytes: float | None = None  # Under a budget: in the time that `seconds` gives.
    variant: str | None = None
    floor_seconds: float | None = None


Row = dict[tuple[str, str], Figures]  # By contender and mode.


@dataclass
class Results:
    machine: Machine | None = None
    facts: dict[str, float] = field(default_factory=dict)
    figures: list[Figures] = field(default_factory=list)

    def rows(self, table: str) -> dict[str, Row]:
        """Of two figures for one cell, the later counts."""
        rows: dict[str, Row] = {}
        for figures in self.figures:
            if figures.table == table:
                rows.setdefault(figures.row, {})[figures.contender, figures.mode] = figures
        return rows

    def add(self, row: list[Figures], path: Path | None) -> None:
        self.figures += row
        for one in row:
            if one.fault:
                print(f"{one.row}: {one.contender} {one.mode}: {one.fault}", file=sys.stderr, flush=True)
        if path:
            draft = path.with_name(f"{path.name}.part")  # A run may be killed while it writes.
            draft.write_text(json.dumps(asdict(self), indent=1))
            draft.replace(path)

    def exit_on_faults(self) -> None:
        if rows := dict.fromkeys(figures.row for figures in self.figures if figures.fault):
            sys.exit(f"Wrong or failed: {'; '.join(rows)}")


def load(paths: Iterable[Path]) -> Results:
    merged = Results()
    for path in paths:
        saved = json.loads(path.read_text())
        machine = Machine(**saved["machine"])
        if merged.machine not in (None, machine):
            sys.exit(f"{path} is from {machine}, and the files before it from {merged.machine}.")
        merged.machine = machine
        merged.facts |= saved["facts"]
        merged.figures += [Figures(**figures) for figures in saved["figures"]]
    return merged
