"""Rewrites the table at the end of docs/op-coverage.md from the lowerings."""

from collections import defaultdict
from pathlib import Path

from torch_webgpu_ops.device import counted, ctc, draws, linalg, lists, recurrent
from torch_webgpu_ops.lowering.aten.pointwise.random import KEYED
from torch_webgpu_ops.lowering.stand_ins import STAND_INS
from torch_webgpu_ops.lowering.table import LOWERINGS

PAGE = Path(__file__).parents[1] / "docs" / "op-coverage.md"
MARKER = "<!-- The rest is written by scripts/op_coverage.py. -->\n"
FAMILIES = {
    "copies": "Copy, cast and fill",
    "elementwise": "Elementwise",
    "clamps": "Elementwise",
    "bessel": "Special functions",
    "special": "Special functions",
    "indexing": "Gather and scatter",
    "scatter_reduce": "Gather and scatter",
    "selection": "Search and selection",
    "counted": "Sized by the data: each reads back one count",
    "reductions": "Reductions",
    "scans": "Reductions",
    "distances": "Reductions",
    "sorting": "Sorting",
    "norms": "Norms",
    "products": "Products and sampling",
    "experts": "Products and sampling",
    "fft": "Fourier transforms",
    **dict.fromkeys(["triangular", "lu", "cholesky", "qr", "spectral", "linalg"], "Linear algebra"),
    "bags": "Gather and scatter",
    "sequences": "Sequences",
    "rejection": "Random numbers",
    "convolution": "Convolution, pooling and resizing",
    "pooling": "Convolution, pooling and resizing",
    "resampling": "Convolution, pooling and resizing",
    "stand_ins": "Kept whole",
    "random": "Random numbers",
    "lists": "Lists of tensors, each in one program",
    "decomposed": "Decomposed by torch, then fused",
}


def page() -> str:
    names = defaultdict(
        set,
        stand_ins=set(STAND_INS),
        random={*KEYED, *draws.KERNELS},
        counted=set(counted.KERNELS),
        lists=set(lists.KERNELS),
        linalg=set(linalg.KERNELS),
        sequences={*ctc.KERNELS, *recurrent.KERNELS},
    )
    for op, lowering in LOWERINGS.items():
        if op.namespace == "aten":
            names[getattr(lowering, "func", lowering).__module__.rpartition(".")[2]].add(op)
    rows = ["| Family | ATen ops |", "| --- | --- |"]
    families = {family: set() for family in FAMILIES.values()}
    for module, ops in names.items():
        families[FAMILIES[module]] |= ops
    for family, ops in families.items():
        listed = sorted({op.overloadpacket.__name__ for op in ops})
        own = [name for name in listed if not (name.endswith("_") and name[:-1] in listed)]
        rows.append(f"| {family} | {' '.join(f'`{name}`' for name in own)} |")
    return PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER + "\n" + "\n".join(rows) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
