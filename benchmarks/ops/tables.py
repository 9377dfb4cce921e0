"""The op benchmark's Markdown tables and chart. Ratios take Dawn, which the README installs."""

import statistics
import sys
from pathlib import Path

from ..cells import LABELS, faults, heading, ratio_cell, speeds, table, time_cell
from ..results import Results, Row


def _cells(name: str, row: Row, way: str) -> dict[str, str]:
    of = {contender: row.get((contender, way)) for contender in LABELS}
    dawn, peers = of["dawn"], ("ort-webgpu", "cuda", "cpu", "ort-cpu")
    cells = {"Work": name} | {LABELS[one]: time_cell(of[one]) for one in ("dawn", "wgpu", *peers)}
    cells |= {f"vs {LABELS[peer]}": ratio_cell(of[peer], dawn) for peer in peers}
    has_ceiling = way == "resident" and dawn and dawn.floor_seconds
    cells["Of ceiling"] = f"{dawn.floor_seconds / dawn.seconds:.0%}" if has_ceiling else ""
    for backend in ("dawn", "wgpu"):
        before = f"{backend}-before"
        cells[LABELS[before]] = time_cell(of[before])
        cells[f"vs {LABELS[before]}"] = ratio_cell(of[before], of[backend])
    return cells | {"Notes": "; ".join(faults({key: one for key, one in row.items() if one.mode == way}))}


def _table(title: str, rows: dict[str, Row], way: str) -> list[str]:
    timed = {name: row for name, row in rows.items() if any(mode == way for _, mode in row)}
    return table(title, [_cells(name, row, way) for name, row in timed.items()])


def _resident_ratios(results: Results, peer: str, backend: str) -> dict[str, float]:
    return speeds(results.rows("ops"), (backend, "resident"), (peer, "resident"))


def markdown(results: Results) -> str:
    rows, dtypes, facts = results.rows("ops"), results.rows("dtypes"), results.facts
    if not rows and not dtypes:
        return ""
    parts = [heading(results)]
    if "bytes_per_second" in facts:
        parts.append(f"Copy bandwidth: {facts['bytes_per_second'] / 1e9:,.0f} GB/s.")
    if "time_growth" in facts:
        parts.append(
            "Ten times the size: {time_growth:.1f} times the time, {memory_growth:.1f} the memory.".format(
                **facts
            )
        )
    parts += _table("Data resident, ms", rows, "resident")
    for peer in ("ort-webgpu", "cuda", "dawn-before"):
        if ratios := list(_resident_ratios(results, peer, "dawn").values()):
            mean = statistics.geometric_mean(ratios)
            parts.append(f"Dawn against {LABELS[peer]}: geometric mean {mean:.2f}, least {min(ratios):.2f}.")
    parts += _table("CPU tensors in and out, ms", rows, "round_trip")
    parts += _table("The other dtypes, data resident, ms", dtypes, "resident")
    return "\n\n".join(parts)


def draw_chart(results: Results, path: Path) -> None:
    series = {name: _resident_ratios(results, "ort-webgpu", name) for name in ("dawn", "wgpu")}
    rows = list(series["dawn"] | series["wgpu"])
    if not rows:
        print("No chart: ORT WebGPU was not timed.", file=sys.stderr)
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.2 + 0.27 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for shift, (name, ratios) in zip((-0.2, 0.2), series.items(), strict=True):
        places = [rows.index(row) + shift for row in ratios]
        bars = axes.barh(places, [value - 1 for value in ratios.values()], 0.4, left=1, label=LABELS[name])
        axes.bar_label(bars, [f"{value:.2f}" for value in ratios.values()], fontsize=6, padding=2)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}x")
    axes.set_yticks(range(len(rows)), rows, fontsize=8)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.axvline(1, color="black", linewidth=1)
    axes.legend()
    title = f"Speed relative to ONNX Runtime WebGPU, data resident\n{results.machine.gpu}"
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=110)
