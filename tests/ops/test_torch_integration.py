"""The ops are good citizens of torch: opcheck, compile, export, the profiler, autocast, vmap and DDP."""

import pytest
import torch
from support import STRICT, ops, run_command
from support.samples import ngram_arguments
from torch.utils._pytree import tree_map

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


def test_the_profiler_shows_ops_by_name_and_variant():
    x = torch.ones(4)
    with torch.profiler.profile() as profile:
        ops.add(x, x)
        x.to("webgpu").softmax(0)
    assert {"webgpu::add", "webgpu::add[same_shape_vec4]", "webgpu::reduce[teams]"} <= {
        e.name for e in profile.events()
    }


def test_inference_mode_changes_nothing():
    assert_same_kernels_and_results(torch.inference_mode()(AllFive().forward))


def test_autocast_casts_as_for_torchs_ops():
    x, grid = torch.randn(1, 1, 4, 4), torch.randn(1, 2, 2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        product = ops.fused_matmul(x, x)
        dtypes = product.dtype, ops.add(product, x).dtype, ops.grid_sample(product, grid).dtype
        torch.testing.assert_close(product, x @ x)
    assert dtypes == (torch.bfloat16, torch.float32, torch.float32)


def hashes(ids, multipliers):
    return ops.ngram_hash_mapping(
        ids, multipliers, torch.tensor([11]), max_ngram_size=2, n_head_per_ngram=1, pad_id=0
    )


@pytest.mark.parametrize(
    ("function", "shapes", "dims", "kernels"),
    [
        (ops.add, [(3, 4), (2, 5, 4)], (0, None), 1),
        (lambda x, y: ops.bitshift(x.long(), y.long(), "LEFT"), [(4, 3), (3,)], (1, 0), 1),
        (lambda a, b: ops.fused_matmul(a, b, 2.0, trans_b=True), [(3, 4), (2, 5, 4)], (0, None), 1),
        (ops.fused_matmul, [(2, 5, 4), (4, 3)], (None, 1), 1),
        (lambda a, bias: ops.fused_matmul(a, a, bias=bias), [(4, 4), (3, 4)], (None, 0), 3),
        (ops.grid_sample, [(2, 1, 4, 4), (3, 2, 2, 2, 2)], (None, 0), 1),
        (lambda a, b: hashes(a.long(), b.long()), [(3, 2, 5), (2,)], (0, None), 1),
        (lambda a, b: hashes(a.long(), b.long()), [(2, 5), (3, 2)], (None, 0), 3),
    ],
)
def test_vmap_equals_a_loop(function, shapes, dims, kernels):
    args = [3 * torch.randn(shape) for shape in shapes]
    with wg.trace() as calls:
        actual = torch.vmap(function, dims)(*args)
    slices = [
        function(*(a if d is None else a.select(d, i) for a, d in zip(args, dims, strict=True)))
        for i in range(3)
    ]
    torch.testing.assert_close(actual, tree_map(lambda *parts: torch.stack(parts), *slices))
    assert len(calls) == kernels


@pytest.mark.thorough
def test_two_processes_train_under_ddp(tmp_path):
    (tmp_path / "train.py").write_text(f"""
import os, torch, torch_webgpu_ops as wg

class Layer(torch.nn.Linear):
    def forward(self, x):
        return torch.ops.webgpu.fused_matmul(x, self.weight, trans_b=True, bias=self.bias)

def train(rank):
    os.environ["TORCH_WEBGPU_ADAPTER"] = "0"
    torch.distributed.init_process_group("gloo", {(tmp_path / "store").as_uri()!r}, rank=rank, world_size=2)
    torch.manual_seed(0)
    ours, stock, data = Layer(4, 3), torch.nn.Linear(4, 3), torch.randn(2, 5, 4)
    stock.load_state_dict(ours.state_dict())
    for model, x in ((torch.nn.parallel.DistributedDataParallel(ours), data[rank]), (stock, data)):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    torch.distributed.destroy_process_group()
    print("same", flush=True)

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
""")
    assert run_command(tmp_path / "train.py", env=STRICT).count("same") == 2
