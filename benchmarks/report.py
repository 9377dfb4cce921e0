"""Turns the op benchmark's report into Markdown tables and a chart."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from .ops import OURS, Report

_LABELS = {"ort-webgpu": "ORT WebGPU", "cuda": "torch CUDA", "cpu": "torch CPU", "ort-cpu": "ORT CPU"}
_LABELS |= {"wgpu": "wgpu", "dawn": "Dawn"}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def _best(times: dict[str, float]) -> float:
    return min(times[name] for name in OURS if name in times)


def _milliseconds(row: Report, way: str, name: str) -> str:
    if name not in row[way]:
        return ""
    return f"{float(f'{row[way][name] * 1e3:.3g}'):g}" + (" (inexact)" if name in row["wrong"] else "")


def _timings(rows: list[Report], way: str, peers: list[str]) -> str:
    def cells(row: Report) -> list[str]:
        times = row[way]
        ratios = [f"{times[peer] / _best(times):.2f}" if peer in times else "" for peer in peers]
        share = [f"{row['floor'] / _best(times):.0%}"] if way == "resident" else []
        return [row["name"], *(_milliseconds(row, way, name) for name in (*OURS, *peers)), *ratios, *share]

    header = [
        "Work",
        *(_LABELS[name] for name in (*OURS, *peers)),
        *(f"vs {_LABELS[peer]}" for peer in peers),
    ]
    return table(header + ["Of ceiling"] * (way == "resident"), [cells(row) for row in rows if row.get(way)])


def _ratios(rows: list[Report], name: str) -> dict[str, float]:
    times = {row["name"]: row.get("resident", {}) for row in rows}
    return {row: t["ort-webgpu"] / t[name] for row, t in times.items() if "ort-webgpu" in t and name in t}


def markdown(report: Report) -> str:
    rows = [row for row in report["rows"] if row["in_table"]]
    planning, scaling = report["planning"], report["scaling"]
    parts = [
        f"{report['gpu']}; {report['cpu']}; torch {report['torch']}. "
        f"Copy bandwidth {report['ceilings']['bytes_per_second'] / 1e9:,.0f} GB/s. "
        f"Planning: {planning['cached'] * 1e6:.0f} µs cached, "
        f"{planning['new_shape'] * 1e3:.2f} ms for a new shape. "
        f"Ten times the size: {scaling['time']:.1f} times the time, {scaling['memory']:.1f} the memory.",
        "### Data resident, ms",
        _timings(rows, "resident", ["ort-webgpu", "cuda"]),
    ]
    for name in OURS:
        if ratios := list(_ratios(rows, name).values()):
            mean = statistics.geometric_mean(ratios)
            parts.append(
                f"On {_LABELS[name]} against ORT WebGPU: geometric mean {mean:.2f}, least {min(ratios):.2f}."
            )
    parts += [
        "### CPU tensors in and out, ms",
        _timings(rows, "round_trip", ["ort-webgpu", "cuda", "cpu", "ort-cpu"]),
        "### The other dtypes, data resident, ms",
        _timings([row for row in report["rows"] if not row["in_table"]], "resident", []),
    ]
    return "\n\n".join(parts)


def draw_chart(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    series = {name: _ratios(report["rows"], name) for name in OURS}
    rows = list(series["wgpu"] | series["dawn"])
    figure = Figure(figsize=(8, 1.2 + 0.27 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for shift, (name, ratios) in zip((-0.2, 0.2), series.items(), strict=True):
        places = [rows.index(row) + shift for row in ratios]
        bars = axes.barh(places, [ratio - 1 for ratio in ratios.values()], 0.4, left=1, label=_LABELS[name])
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios.values()], fontsize=6, padding=2)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda ratio, _: f"{ratio:g}x")
    axes.set_yticks(range(len(rows)), rows, fontsize=8)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.axvline(1, color="black", linewidth=1)
    axes.legend()
    figure.suptitle(f"Speed relative to ONNX Runtime WebGPU, data resident\n{report['gpu']}", fontsize=10)
    figure.savefig(path, dpi=110)
