"""The README's chart: Dawn against each peer, on the work that the peer is for."""

import statistics
from collections import defaultdict
from pathlib import Path

from .cells import speeds
from .results import Results


def _by_op(ratios: dict[str, float]) -> dict[str, float]:
    groups = defaultdict(list)
    for name, value in ratios.items():
        groups[name.split()[0]].append(value)
    return {f"{op}, mean of {len(own)}": statistics.geometric_mean(own) for op, own in groups.items()}


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    panels = {
        "generate() on GGUF files, against llama.cpp (Vulkan)": speeds(
            results.rows("language"), ("dawn", "eager"), ("llama.cpp", "eager")
        ),
        "Compiled, against eager CUDA": speeds(
            results.rows("models"), ("dawn", "compiled"), ("cuda", "eager")
        ),
        "Single ops, against ONNX Runtime WebGPU": _by_op(
            speeds(results.rows("ops"), ("dawn", "resident"), ("ort-webgpu", "resident"))
        ),
    }
    panels = {title: ratios for title, ratios in panels.items() if ratios}
    counts = [len(ratios) for ratios in panels.values()]
    figure = Figure(figsize=(9, 1.4 + 0.17 * sum(counts)), layout="constrained")
    column = figure.subplots(len(panels), sharex=True, height_ratios=counts, squeeze=False)[:, 0]
    for axes, (title, ratios) in zip(column, panels.items(), strict=True):
        colours = ["tab:blue" if value >= 1 else "tab:orange" for value in ratios.values()]
        bars = axes.barh(list(ratios), [value - 1 for value in ratios.values()], left=1, color=colours)
        axes.bar_label(bars, [f"{value:.2f}" for value in ratios.values()], fontsize=7, padding=2)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}x")
        axes.set_xlim(1 / 16, 16)
        axes.set_ylim(len(ratios) - 0.4, -0.6)
        axes.tick_params(labelsize=7.5)
        axes.axvline(1, color="black", linewidth=1)
        axes.set_title(title, fontsize=9)
    figure.suptitle(f"Relative speed on an {results.machine.gpu}", fontsize=10)
    figure.savefig(path, dpi=100)
