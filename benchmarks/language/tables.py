"""The language benchmark's Markdown tables."""

from ..cells import LABELS, faults, heading, number, ratio_cell, table, time_cell
from ..results import Figures, Results, Row
from .llama_cpp import NAME, WITHOUT_UNITS
from .rows import COSTS, TABLE, yardstick_of

_OURS = ("dawn", "wgpu", "dawn-before", "wgpu-before")


def _rate(figures: Figures | None) -> str:
    if figures is None or figures.seconds is None:
        return "FAILED" if figures else ""
    return number(1 / figures.seconds) + "*" * bool(figures.fallbacks) + " WRONG" * bool(figures.fault)


def _yardstick(name: str, rows: dict[str, Row]) -> Row:
    return rows.get(yardstick_of(name), {}) if yardstick_of(name) != name else {}


def _rate_cells(name: str, rows: dict[str, Row], file_bytes: float | None) -> dict[str, str]:
    row, greedy = rows[name], _yardstick(name, rows)
    sides = {side: row.get((side, "eager")) for side in (NAME, WITHOUT_UNITS, *_OURS)}
    cells = {"Work": name} | {LABELS[side]: _rate(figures) for side, figures in sides.items()}
    cells |= {f"{LABELS[side]} vs {NAME}": ratio_cell(sides[NAME], sides[side]) for side in _OURS}
    cells[f"No matrix units: wgpu vs {NAME}"] = ratio_cell(sides[WITHOUT_UNITS], sides["wgpu"])
    for side in _OURS:
        cells[f"{LABELS[side]} vs its greedy rate"] = ratio_cell(greedy.get((side, "eager")), sides[side])
    ours = sides["dawn"] or sides["wgpu"]
    cells["First call, s"] = f"{ours.first_seconds:.1f}" if ours and ours.first_seconds else ""
    peak = ours and ours.peak_bytes
    cells["Peak memory / file"] = f"{peak / file_bytes:.2f}" if peak and file_bytes else ""
    return cells | {"Notes": "; ".join(faults(row))}


def _cost_cells(name: str, rows: dict[str, Row]) -> dict[str, str]:
    row, single = rows[name], _yardstick(name, rows)
    cells = {"Work": name} | {LABELS[side]: time_cell(row.get((side, "eager"))) for side in _OURS}
    for side in _OURS:
        ratio = ratio_cell(row.get((side, "eager")), single.get((side, "eager")))
        cells[f"{LABELS[side]}, in steps of 1"] = ratio
    return cells | {"Notes": "; ".join(faults(row))}


def markdown(results: Results) -> str:
    rates, costs = results.rows(TABLE), results.rows(COSTS)
    parts = table("Language models, tokens/s", [_rate_cells(n, rates, results.facts.get(n)) for n in rates])
    parts += table("What a step, a call and a process cost, ms", [_cost_cells(name, costs) for name in costs])
    return "\n\n".join([heading(results), *parts]) if parts else ""
