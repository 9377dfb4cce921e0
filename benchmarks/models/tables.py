"""The model benchmark's Markdown tables. Ratios take Dawn, which the README installs."""

from collections.abc import Callable, Iterable

from ..cells import LABELS, faults, heading, number, ratio_cell, table, time_cell
from ..results import Figures, Results, Row

_MODES = ("eager", "compiled")
_LEGEND = (
    "Two figures in a cell are eager / compiled. A * marks a time in which ops fell back to the CPU; the "
    "notes count them for one call. The first call includes compiling, while other workers do the same."
)


def _pair(cells: Iterable[str]) -> str:
    cells = list(cells)
    return " / ".join(cell or "-" for cell in cells) if any(cells) else ""


def _note(
    title: str, row: Row, show: Callable[[Figures], str], contenders: Iterable[str] = LABELS
) -> list[str]:
    """One figure for each contender, eager before compiled."""
    parts = []
    for contender in contenders:
        modes = ("eager", "compiled", "constant", "changing")
        if text := _pair(show(row[contender, mode]) for mode in modes if (contender, mode) in row):
            parts.append(f"{LABELS[contender]} {text}")
    return [f"{title}: {', '.join(parts)}"] if parts else []


def _fallbacks(row: Row) -> list[str]:
    return _note("fallbacks", row, lambda one: f"{sum(one.fallbacks.values()):,}" if one.fallbacks else "")


def _model_cells(name: str, row: Row) -> dict[str, str]:
    cells = {"Work": name} | {LABELS[peer]: time_cell(row.get((peer, "eager"))) for peer in ("cuda", "cpu")}
    for backend in ("dawn", "wgpu"):
        cells |= {f"{LABELS[backend]} {mode}": time_cell(row.get((backend, mode))) for mode in _MODES}
    for peer in ("cuda", "cpu"):
        ratios = (ratio_cell(row.get((peer, "eager")), row.get(("dawn", mode))) for mode in _MODES)
        cells[f"vs {LABELS[peer]}"] = _pair(ratios)
    ratios = (ratio_cell(row.get(("cuda", "eager")), row.get(("wgpu", mode))) for mode in _MODES)
    cells["No matrix units: wgpu vs CUDA"] = _pair(ratios)
    for backend in ("dawn", "wgpu"):
        before = f"{backend}-before"
        cells[LABELS[before]] = _pair(time_cell(row.get((before, mode))) for mode in _MODES)
        ratios = (ratio_cell(row.get((before, mode)), row.get((backend, mode))) for mode in _MODES)
        cells[f"vs {LABELS[before]}"] = _pair(ratios)
    shown = ("cuda", "dawn", "dawn-before")
    peak = _note("peak MiB", row, lambda one: number(one.peak_bytes / 2**20) if one.peak_bytes else "", shown)
    first = _note(
        "first call, s", row, lambda one: f"{one.first_seconds:.1f}" if one.first_seconds else "", shown[1:]
    )
    return cells | {"Notes": "; ".join(faults(row) + _fallbacks(row) + peak + first)}


def _host_cells(name: str, row: Row) -> dict[str, str]:
    modes = list(dict.fromkeys(mode for _, mode in row))

    def times(contender: str) -> str:
        text = _pair(time_cell(row.get((contender, mode)), unit=1e-6) for mode in modes)
        growth = ratio_cell(row.get((contender, "changing")), row.get((contender, "constant")))
        return f"{text} ({growth}x)" if growth else text

    cells = {"Work": name.removeprefix("host: ")} | {label: times(one) for one, label in LABELS.items()}
    for peer in ("cuda", "dawn-before"):
        ratios = (ratio_cell(row.get((peer, mode)), row.get(("dawn", mode))) for mode in modes)
        cells[f"vs {LABELS[peer]}"] = _pair(ratios)
    submits = _note("submits", row, lambda one: str(one.submits or ""))
    return cells | {"Notes": "; ".join(faults(row) + _fallbacks(row) + submits)}


def markdown(results: Results) -> str:
    models = table("Whole models, ms", [_model_cells(*item) for item in results.rows("models").items()])
    host = table(
        "The host's time, µs: a number that stays / that never repeats (their ratio)",
        [_host_cells(*item) for item in results.rows("host").items()],
    )
    parts = models + [_LEGEND] * bool(models) + host
    return "\n\n".join([heading(results), *parts]) if parts else ""
