"""A compiled graph refuses the writes to overlapping memory that eager mode refuses."""

import pytest
import torch


def shifted_assignment(x):
    x[1:] = x[:-1]


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x[1:].add_(x[:-1]),
        lambda x: (x * 2)[:1].expand(3).mul_(2),
        lambda x: x.index_add_(0, x[:2].long(), x[2:4]),
        shifted_assignment,
    ],
)
def test_a_compiled_graph_refuses_the_overlaps_that_eager_mode_refuses(write):
    torch.compiler.reset()
    for function, device in ((write, "cpu"), (torch.compile(write, backend="webgpu"), "webgpu")):
        with pytest.raises(RuntimeError, match="single memory location"):
            function(torch.arange(6.0, device=device))


def test_so_it_does_if_only_a_later_calls_inputs_overlap():
    add, x = torch.compile(lambda a, b: a.add_(b), backend="webgpu"), torch.arange(6.0, device="webgpu")
    assert add(x[:3], x[3:].clone()).tolist() == [3, 5, 7]
    assert add(x[:3], x[3:]).tolist() == [6, 9, 12]
    with pytest.raises(RuntimeError, match="single memory location"):
        add(x[:3], x[1:4])
