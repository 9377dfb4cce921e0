"""Ops whose size only the data tells read back one count."""

import pytest
import torch
from support.parity import compare_with_cpu

from torch_webgpu_ops.gpu.context import current_gpu


@pytest.fixture
def bytes_read(monkeypatch):
    """Of each wait for the GPU."""
    faults, sizes = current_gpu().faults, []
    start = faults.start_download
    monkeypatch.setattr(
        faults, "start_download", lambda reads: sizes.append(sum(r[2].nbytes for r in reads)) or start(reads)
    )
    return sizes


def assigned(x):
    x = x.clone()
    x[x > 2] = x[:, 0].sum()
    x[x[:, 0] > 1] += 1
    return x


COUNTED = {
    "nonzero": lambda x: x.nonzero(),
    "nothing": lambda x: (x > 9).nonzero(),
    "mask": lambda x: x[x > 2],
    "mask_of_rows": lambda x: x[:, x[0] > 1],
    "assigned": assigned,
    "masked_select": lambda x: x.masked_select(x[0] > 1),
    "bincount": lambda x: x.flatten().bincount(minlength=3),
    "weighted_bincount": lambda x: x[0].bincount(x[1].float()),
    "repeat_interleave": lambda x: x.repeat_interleave(x[0], 1),
    "unique": lambda x: x.unique(return_inverse=True, return_counts=True),
    "unique_consecutive": lambda x: x.unique_consecutive(return_inverse=True, return_counts=True),
    "consecutive_slices": lambda x: x.view(7, 10, 30).mT.unique_consecutive(dim=0),
}


@pytest.mark.parametrize("name", COUNTED)
def test_only_counts_are_read_back(name, bytes_read):
    x = torch.randint(5, (70, 30))
    COUNTED[name](x.to("webgpu"))
    assert bytes_read in ([8], [8, 8]) and (len(bytes_read) == 1 or name == "assigned")
    assert compare_with_cpu(COUNTED[name], x)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: (x - 1).bincount(),
        lambda x: x.repeat_interleave(x - 1),
        lambda x: x.repeat_interleave(x, output_size=2),
        lambda x: x[x[1:] > 0],
        lambda x: x.masked_scatter(x >= 0, x[:2]),
    ],
)
def test_a_wrong_count_raises_as_on_the_cpu(wrong):
    assert compare_with_cpu(wrong, torch.arange(4)) is None
