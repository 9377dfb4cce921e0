import json
import random

import pytest
import torch
from support import FLOATS, ROOT, on_gpu, ops, oracles, random_tensor, require_variant, scramble
from support.oracles import check_fused_matmul

import torch_webgpu_ops as wg
from torch_webgpu_ops.gpu.context import current_gpu
from torch_webgpu_ops.planner.manifest.catalog import builtin_manifest

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(
    ("a", "b", "kwargs", "variant"),
    [
        ((1, 64), (64, 256), {}, "f32_m1_gemv_vec4"),
        ((64,), (250, 64), {"trans_b": True}, "gemv_transposed"),
        ((3, 65), (65, 7), {}, "gemv"),
        ((5,), (5,), {}, "gemv_transposed"),
        ((2_000_000,), (2_000_000,), {}, "gemv_splitk"),
        ((2, 50, 36), (72, 36), {"trans_b": True}, "plain_rank2_tiled_reg"),
        ((1500, 20), (20, 1540), {}, "plain_rank2_tiled_reg"),
        ((2, 1, 33, 9), (3, 9, 65), {}, "broadcast_rank4_tiled_reg"),
        ((40, 3, 8), (3, 8, 40), {"trans_batch_a": True}, "transbatch_a_tiled_reg"),
        ((40, 9), (9,), {"trans_b": True}, "tiled"),
        ((20, 3000), (3000, 50), {}, "tiled_splitk"),
        ((65536, 1, 2), (65536, 2, 1), {}, "small_batched"),
        ((70000, 33, 1), (70000, 1, 2), {}, "tiled"),
    ],
)
def test_shapes_choose_their_variant(a, b, kwargs, variant):
    a, b = torch.randn(a), torch.randn(b)
    check_fused_matmul(on_gpu(ops.fused_matmul, a, b, **kwargs, variant=variant), a, b, **kwargs)


@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize(
    ("variant", "usual", "tile"),
    [
        ("plain_rank2_tiled_reg", "MEDIUM_TILE", "HUGE_TILE"),
        ("gemv", "GEMV_NARROW_TILE", "GEMV_WIDE_TILE"),
        ("subgroup_matrix", "UNITS_MEDIUM_TILE", "UNITS_LARGE_TILE"),
        ("subgroup_matrix", "UNITS_MEDIUM_TILE", "UNITS_LONE_TILE"),
    ],
)
def test_tiles_meant_for_large_products_are_right(variant, usual, tile, trans_b, tmp_path):
    require_variant(next(v for v in builtin_manifest("fused_matmul").variants if v.id == variant))
    adapter = wg.adapter_info()
    if "UNITS" in tile and (adapter.is_software or adapter.limits["maxComputeWorkgroupStorageSize"] < 49152):
        pytest.skip("this tile needs 48 KB of workgroup memory, and lavapipe takes minutes to compile it")
    manifest = json.loads((ROOT / "specs" / "fused_matmul.json").read_text())
    manifest["tunables"][usual] = manifest["tunables"][tile]
    (tmp_path / "fused_matmul.json").write_text(json.dumps(manifest))
    a, b = torch.randn(2 if variant == "gemv" else 130, 136).half(), torch.randn(136, 136).half()
    with wg.options(specs=tmp_path, variant=variant):
        result = on_gpu(ops.fused_matmul, a, b, trans_b=trans_b, variant=variant)
    check_fused_matmul(result, a, b, trans_b=trans_b)


def test_an_empty_inner_axis_gives_the_bias():
    a, b, bias = torch.empty(2, 0), torch.empty(0, 3), torch.randn(3)
    assert torch.equal(on_gpu(ops.fused_matmul, a, b), torch.zeros(2, 3))
    assert torch.equal(on_gpu(ops.fused_matmul, a, b, bias=bias), bias.expand(2, 3))


@pytest.mark.parametrize(("a", "b"), [((0, 4), (4, 3)), ((2, 4), (4, 0)), ((0, 2, 4), (0, 4, 3))])
def test_an_empty_result_has_its_shape(a, b):
    a, b = torch.randn(a), torch.randn(b)
    assert on_gpu(ops.fused_matmul, a, b).shape == (a @ b).shape


@pytest.mark.parametrize("rows", [1, 70])
def test_float16_sums_in_float32(rows):
    a = torch.full((rows, 4096), 16, dtype=torch.float16)
    b = torch.tensor([2250, 2250, -2250, -2250], dtype=torch.float16).repeat(1024)[:, None].repeat(1, 64)
    assert not on_gpu(ops.fused_matmul, a, b).any()


def test_alpha_applies_before_rounding():
    a = torch.full((8, 8), 256, dtype=torch.float16)
    assert on_gpu(ops.fused_matmul, a, a, 1 / 1024).unique().tolist() == [512]


def test_an_infinity_stays_in_its_row_and_column():
    a, b = torch.rand(37, 21) + 1, torch.rand(21, 45) + 1
    a[-1, -1] = b[-1, -1] = torch.inf
    torch.testing.assert_close(on_gpu(ops.fused_matmul, a, b, variant="plain_rank2_tiled_reg"), a @ b)


def random_product(rng, dtype):
    m, k, n = (rng.choice([1, 2, 3, 4, 8, 17, 40, 64, 67]) for _ in "mkn")
    batch = [rng.choice([1, 2, 3]) for _ in range(rng.randint(0, 2))]
    moves = bool(batch) and rng.random() < 0.4
    kwargs = {"alpha": rng.choice([1.0, -0.5]), "bias": rng.choice([None, random_tensor((n,), dtype)])}
    operands = []
    for name, sides in (("a", [m, k]), ("b", [k, n])):
        own = [rng.choice([size, size, 1]) for size in batch[0 if moves else rng.randint(0, 1) :]]
        operand = random_tensor(own + sides, dtype)
        if rng.random() < 0.5:
            operand, kwargs[f"trans_{name}"] = operand.mT, True
        if moves and rng.random() < 0.7:
            operand, kwargs[f"trans_batch_{name}"] = operand.movedim(-2, 0), True
        operands.append(operand.contiguous())
    return operands, kwargs


@pytest.mark.parametrize("seed", range(48))
def test_random_shapes_strides_and_attributes(seed):
    rng = random.Random(seed)
    operands, kwargs = random_product(rng, rng.choice(FLOATS))
    given = [rng.choice([operand, scramble(operand, rng)]) for operand in operands]
    check_fused_matmul(on_gpu(ops.fused_matmul, *given, **kwargs), *operands, **kwargs)


def check_gradients(operands, kwargs):
    leaves = [leaf.requires_grad_() for leaf in (*operands, kwargs.get("bias")) if leaf is not None]
    result = ops.fused_matmul(*operands, **kwargs)
    grad = torch.randn_like(result)
    with wg.trace() as calls:
        ours = torch.autograd.grad(result, leaves, grad)
    assert [(call.op, call.variant is not None) for call in calls] == [("fused_matmul", True)] * 2
    expected = torch.autograd.grad(oracles.matmul(*operands, **kwargs), leaves, grad.double())
    torch.testing.assert_close(ours, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_the_backward_pass_runs_on_the_gpu(seed):
    check_gradients(*random_product(random.Random(seed), torch.float32))


@pytest.mark.parametrize(("a", "b"), [((4,), (4,)), ((4,), (2, 4, 3)), ((2, 3, 4), (4,))])
def test_vectors_have_gradients(a, b):
    check_gradients([torch.randn(a), torch.randn(b)], {"trans_a": len(a) == 1})


def test_a_new_length_compiles_no_new_shader():
    weight, bias = torch.randn(96, 64), torch.randn(96)
    ops.fused_matmul(torch.randn(2, 40, 64), weight, trans_b=True, bias=bias)
    compiled = current_gpu().kernels.compiled
    for batch, length in ((1, 77), (3, 41), (7, 128)):
        x = torch.randn(batch, length, 64)
        on_gpu(ops.fused_matmul, x, weight, 0.3, trans_b=True, bias=bias, variant="plain_rank2_tiled_reg")
    assert current_gpu().kernels.compiled == compiled


@pytest.mark.parametrize(
    "devices", [("webgpu", "webgpu"), ("cpu", "cpu"), ("cpu", "webgpu"), ("webgpu", "cpu")]
)
def test_explain_names_the_variant_that_a_slice_gets(devices):
    a, b = torch.randn(1, 256, device=devices[0]), torch.randn(256, 260, device=devices[1])
    on_gpu(ops.fused_matmul, a, b[:, 1:257])
