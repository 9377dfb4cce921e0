"""The language benchmark's Markdown table."""

from ..cells import LABELS, faults, heading, number, ratio_cell, table
from ..results import Figures, Results, Row
from .llama_cpp import NAME
from .rows import TABLE


def _rate(figures: Figures | None) -> str:
    if figures is None or figures.seconds is None:
        return "FAILED" if figures else ""
    return number(1 / figures.seconds) + "*" * bool(figures.fallbacks) + " WRONG" * bool(figures.fault)


def _cells(name: str, row: Row, file_bytes: float) -> dict[str, str]:
    sides = {side: row.get((side, "eager")) for side in (NAME, "dawn", "wgpu", "cuda")}
    cells = {"Work": name} | {LABELS[side]: _rate(figures) for side, figures in sides.items()}
    cells |= {f"{LABELS[side]} vs {NAME}": ratio_cell(sides[NAME], sides[side]) for side in ("dawn", "wgpu")}
    ours = sides["dawn"] or sides["wgpu"]
    cells["First call, s"] = f"{ours.first_seconds:.1f}" if ours and ours.first_seconds else ""
    cells["Peak memory / file"] = f"{ours.peak_bytes / file_bytes:.2f}" if ours and ours.peak_bytes else ""
    return cells | {"Notes": "; ".join(faults(row))}


def markdown(results: Results) -> str:
    rows = [_cells(name, row, results.facts[name]) for name, row in results.rows(TABLE).items()]
    return "\n\n".join([heading(results), *table("Language models, tokens/s", rows)]) if rows else ""
