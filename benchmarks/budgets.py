"""The table of the rows that were also timed under a memory budget."""

from .cells import number, ratio_cell, table, time_cell
from .contenders import UNDER_BUDGET
from .results import Figures, Results


def _cells(limited: Figures, results: Results) -> dict[str, str]:
    row = results.rows(limited.table)[limited.row]
    unlimited = row.get((limited.contender.removesuffix(UNDER_BUDGET), limited.mode))
    return {
        "Work": limited.row + ", compiled" * (limited.mode == "compiled"),
        "Budget": limited.budget or "",
        "With no limit": time_cell(unlimited),
        "Under the budget": time_cell(limited),
        "vs no limit": ratio_cell(unlimited, limited),
        "vs CUDA with no limit": ratio_cell(row.get(("cuda", "eager")), limited),
        "Peak, MiB": number((limited.reserved_bytes or 0) / 2**20),
        "Uploaded, MiB": number(round((limited.uploaded_bytes or 0) / 2**20)),
    }


def markdown(results: Results) -> str:
    latest = {(figures.row, figures.mode): figures for figures in results.figures if figures.budget}
    return "\n\n".join(table("Under a memory budget, ms", [_cells(one, results) for one in latest.values()]))
