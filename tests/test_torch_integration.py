"""The ops are good citizens of torch: opcheck, torch.compile and torch.export."""

import pytest
import torch
from samples import ngram_arguments
from support import ops

import torch_webgpu_ops as wg


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


@pytest.mark.parametrize(
    ("op", "make"),
    [
        ("add", lambda: ((leaf(3, 4), leaf(4)), {})),
        ("bitshift", lambda: ((torch.arange(6), torch.tensor(2), "LEFT"), {})),
        ("fused_matmul", lambda: ((leaf(2, 3, 4), leaf(5, 4), 0.5), {"trans_b": True, "bias": leaf(5)})),
        ("grid_sample", lambda: ((leaf(2, 2, 4, 5), leaf(2, 3, 3, 2), "bicubic", "border"), {})),
        ("ngram_hash_mapping", lambda: ngram_arguments(torch.int64, 2, 5, 3, 2)),
    ],
)
def test_opcheck_passes(op, make):
    args, kwargs = make()
    assert set(torch.library.opcheck(getattr(ops, op).default, tuple(args), kwargs).values()) == {"SUCCESS"}


class AllFive(torch.nn.Module):
    def forward(self, x, weight, ids):
        hashes, present = ops.ngram_hash_mapping(
            ids, torch.tensor([3, 5]), torch.tensor([11]), max_ngram_size=2, n_head_per_ngram=1, pad_id=0
        )
        hidden = ops.add(
            ops.fused_matmul(x, weight, trans_b=True), ops.bitshift(hashes, hashes % 2, "LEFT").float()
        )
        return ops.grid_sample(hidden[:, None], x[:, :, None, :2]), present


def inputs(batch, length):
    return torch.randn(batch, length, 4), torch.randn(6, 4), torch.randint(9, (batch, length))


def assert_same_kernels_and_results(transformed):
    for shape in ((2, 3), (4, 7)):
        args = inputs(*shape)
        with wg.trace() as eager_calls:
            expected = AllFive()(*args)
        with wg.trace() as calls:
            torch.testing.assert_close(transformed(*args), expected)
        assert len(calls) == 5
        assert set(calls) == set(eager_calls)


def test_a_dynamic_full_graph_compiles():
    assert_same_kernels_and_results(
        torch.compile(AllFive(), fullgraph=True, dynamic=True, backend="aot_eager")
    )


def test_an_export_with_dynamic_shapes_runs():
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    program = torch.export.export(AllFive(), inputs(3, 5), dynamic_shapes=(sizes, None, sizes))
    assert_same_kernels_and_results(program.module())
