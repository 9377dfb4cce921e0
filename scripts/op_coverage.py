"""Rewrites the table at the end of docs/device.md from the lowerings."""

from collections import defaultdict
from pathlib import Path

from torch_webgpu_ops.lowering.random import KEYED
from torch_webgpu_ops.lowering.stand_ins import STAND_INS
from torch_webgpu_ops.lowering.table import LOWERINGS

PAGE = Path(__file__).parents[1] / "docs" / "device.md"
MARKER = "<!-- The rest is written by scripts/op_coverage.py. -->\n"
FAMILIES = {
    "copies": "Copy, cast and fill",
    "elementwise": "Elementwise",
    "indexing": "Gather and scatter",
    "reductions": "Reductions",
    "sorting": "Sorting",
    "norms": "Norms",
    "products": "Products and sampling",
    "stand_ins": "Kept whole",
    "random": "Random numbers",
    "decomposed": "Decomposed by torch, then fused",
}


def page() -> str:
    names = defaultdict(set, stand_ins=set(STAND_INS), random=set(KEYED))
    for op, lowering in LOWERINGS.items():
        if op.namespace == "aten":
            names[getattr(lowering, "func", lowering).__module__.rpartition(".")[2]].add(op)
    rows = ["| Family | ATen ops |", "| --- | --- |"]
    for module, ops in sorted(names.items(), key=lambda item: list(FAMILIES).index(item[0])):
        listed = sorted({op.overloadpacket.__name__ for op in ops})
        own = [name for name in listed if not (name.endswith("_") and name[:-1] in listed)]
        rows.append(f"| {FAMILIES[module]} | {' '.join(f'`{name}`' for name in own)} |")
    return PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER + "\n" + "\n".join(rows) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
