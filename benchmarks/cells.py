"""The parts of a Markdown table that both benchmarks use."""

from collections.abc import Mapping, Sequence

from .contenders import UNDER_BUDGET
from .results import Figures, Results, Row

LABELS = {
    "cuda": "CUDA",
    "cpu": "CPU",
    "ort-webgpu": "ORT WebGPU",
    "ort-cpu": "ORT CPU",
    "llama.cpp": "llama.cpp",
    "llama.cpp-no-units": "llama.cpp, no matrix units",
}
LABELS |= {"dawn": "Dawn", "wgpu": "wgpu", "dawn-before": "Dawn before", "wgpu-before": "wgpu before"}
LABELS |= {name + UNDER_BUDGET: f"{LABELS[name]} under the budget" for name in ("dawn", "wgpu")}


def heading(results: Results) -> str:
    machine = results.machine
    warning = " A software adapter: these times say nothing about speed." * machine.is_software
    return (
        f"{machine.gpu}; {machine.cpu}; torch {machine.torch}. Ratios are speeds: under 1 is a loss.{warning}"
    )


def table(title: str, rows: Sequence[dict[str, str]]) -> list[str]:
    """The title and the table, without its empty columns; nothing if it has no rows."""
    if not rows:
        return []
    header = [column for column in rows[0] if any(row[column] for row in rows)]
    lines = [header, ["---"] * len(header), *([row[column] for column in header] for row in rows)]
    text = "\n".join(f"| {' | '.join(cell.replace('|', '/') for cell in line)} |" for line in lines)
    return [f"### {title}", text]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def time_cell(figures: Figures | None, unit: float = 1e-3) -> str:
    if figures is None:
        return ""
    if figures.seconds is None:
        return "FAILED"
    marks = "*" * bool(figures.fallbacks) + " (inexact)" * figures.is_inexact + " WRONG" * bool(figures.fault)
    return number(figures.seconds / unit) + marks


def ratio(over: Figures | None, under: Figures | None) -> float | None:
    """A wrong result earns none."""
    if not over or not under or over.fault or under.fault:
        return None
    return over.seconds / under.seconds


def speeds(rows: Mapping[str, Row], ours: tuple[str, str], peer: tuple[str, str]) -> dict[str, float]:
    """Ours over the peer's, each named by contender and mode, for the rows where both are right."""
    ratios = {name: ratio(row.get(peer), row.get(ours)) for name, row in rows.items()}
    return {name: value for name, value in ratios.items() if value}


def ratio_cell(over: Figures | None, under: Figures | None) -> str:
    value = ratio(over, under)
    return "" if value is None else f"{value:.2f}" if value >= 0.1 else f"{value:.2g}"


def faults(row: Row) -> list[str]:
    return [f"{LABELS[one.contender]} {one.mode}: {one.fault}" for one in row.values() if one.fault]
