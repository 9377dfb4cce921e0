"""Expressions in the inputs and outputs of hand-written kernels. All run between guard words."""

import dataclasses
import json

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, check_compiled, ops, to_device
from support.samples import packed_weight

import torch_webgpu_ops as wg
from torch_webgpu_ops.gpu.context import current_gpu
from torch_webgpu_ops.planner.manifest.catalog import builtin_manifest
from torch_webgpu_ops.planner.selection import missing_requirement

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("between_guards")]
attend = F.scaled_dot_product_attention
PRODUCTS = {
    "small_batched": (3, 16, 12),
    "gemv_splitk": (2, 72, 40),
    "gemv_transposed": (1, 37, 9),
    "subgroup_matrix": (24, 48, 40),
    "subgroup_matrix_tail_broadcast": (19, 35, 21),
    "tiled_splitk": (9, 64, 36),
    "plain_rank2_tiled_reg": (33, 22, 70),
}


def ran(function, *args, **tolerance):
    return check_compiled(function, *args, **{"rtol": 1e-4, "atol": 1e-4} | tolerance)


def product_cases():
    for variant in builtin_manifest("fused_matmul").variants:
        missing = missing_requirement(variant.requires, current_gpu().profile)
        dtypes = [torch.float16] if variant.requires.features else [torch.float32, torch.float16]
        for dtype in dtypes if variant.id in PRODUCTS else ():
            skip = pytest.mark.skipif(bool(missing), reason=str(missing))
            yield pytest.param(variant.id, dtype, id=f"{variant.id}-{dtype}", marks=skip)


@pytest.mark.parametrize(("variant", "dtype"), list(product_cases()))
def test_a_product_takes_expressions_on_all_three_sides(variant, dtype):
    def layer(x, weight, scale, residual):
        return (F.linear(-x, weight.to(dtype) * scale) + residual).float()

    rows, depth, columns = PRODUCTS[variant]
    x, residual = torch.randint(-3, 4, (rows, depth)).to(dtype), torch.randint(9, (columns,)).to(dtype)
    weight, scale = (
        torch.randint(-8, 8, (columns, depth), dtype=torch.int8),
        torch.randint(1, 4, (columns, 1)) / 2,
    )
    with wg.options(variant=variant), wg.trace() as calls:
        ran(layer, x, weight, scale.to(dtype), residual, rtol=0, atol=0)
    assert [(call.op, call.variant) for call in calls] == [("fused_matmul", variant)]


@pytest.mark.parametrize("rows", [1, 300])
def test_a_quantized_weight_is_never_written_out(rows):
    args = torch.randn(rows, 256), torch.randint(-128, 128, (512, 256), dtype=torch.int8), torch.rand(512, 1)
    assert ran(lambda a, w, scale: F.linear(a, w.float() * scale), *args, atol=1e-2) == ["fused_matmul"]


def rotated(y, cos, sin):
    lower, upper = y.chunk(2, -1)
    return y * cos + torch.cat([-upper, lower], -1) * sin


def interleaved(y, cos, sin):
    return y * cos + torch.stack([-y[..., 1::2], y[..., ::2]], -1).flatten(-2) * sin


@pytest.mark.parametrize(("rotate", "rows", "depth"), [(rotated, 1, 8), (rotated, 3, 6), (interleaved, 2, 8)])
def test_a_product_rotates_its_result_into_a_cache(rotate, rows, depth):
    def layer(x, weight, bias, cos, sin, cache):
        cache[2 : 2 + rows] = rotate(F.linear(x, weight, bias).view(rows, 2, depth), cos, sin)

    args = torch.randn(rows, 16), torch.randn(2 * depth, 16), torch.randn(2 * depth)
    assert ran(layer, *args, *torch.randn(2, rows, 1, depth), torch.zeros(9, 2, depth)) == ["fused_matmul"]


@pytest.mark.parametrize("rows", [1, 24])
def test_pairs_that_a_kernel_does_not_store_together_are_rotated_apart(rows):
    def layer(x, weight, cos, sin):
        return rotated((x @ weight).view(rows, 2, 8), cos, sin)

    args = torch.randn(rows, 16), torch.randn(16, 16), *torch.randn(2, 8)
    assert ran(layer, *args) == ["fused_matmul", "elementwise"]


@pytest.mark.dawn
@pytest.mark.parametrize(("variant", "dtype"), [("gemv", torch.float32), ("gemv_integer", torch.float16)])
def test_a_packed_product_takes_a_norm_and_a_rotation(variant, dtype):
    def layer(x, scale, weight, cos, sin):
        y = ops.quantized_matmul(F.rms_norm(x, (256,), scale).to(dtype), weight, "q4_k")
        return rotated(y.view(2, 12).float(), cos, sin)

    args = torch.randn(1, 256) * 50, torch.rand(256), packed_weight("q4_k", 24, 256), *torch.randn(2, 12)
    size = layer(*args).abs().max().item()
    with wg.options(variant=variant):
        assert ran(layer, *args, rtol=0, atol=size * max(2 * torch.finfo(dtype).eps, 1e-5)) == [
            "quantized_matmul"
        ]


@pytest.mark.parametrize(
    ("rows", "width", "cores", "kernels"),
    [(1, 1100, 1, 1), (1, 37, 1, 1), (2, 36, 1, 2), (1, 5000, 1, 2), (1, 5000, 2, 1)],
)
def test_one_row_is_normalized_in_the_product_if_the_gpu_has_cores_to_spare(
    rows, width, cores, kernels, monkeypatch
):
    def layer(x, scale, bias, weight):
        return F.linear(F.layer_norm(x, (width,), scale, bias), weight)

    monkeypatch.setattr(current_gpu(), "profile", dataclasses.replace(current_gpu().profile, cores=cores))
    args = torch.randn(rows, width) + 3, *torch.randn(2, width), torch.randn(8, width) / width
    assert len(ran(layer, *args)) == kernels


def test_dear_work_is_written_out_if_the_kernel_would_repeat_it():
    def layer(x, weight):
        return F.gelu(x) @ weight

    assert ran(layer, torch.randn(160, 32), torch.randn(32, 16)) == ["fused_matmul"]
    assert ran(layer, torch.randn(160, 32), torch.randn(32, 2048)) == ["elementwise", "fused_matmul"]
    assert ran(layer, torch.randn(40, 8), torch.randn(8, 2048)) == ["fused_matmul"]  # A dispatch costs more.


def test_a_port_reads_any_part_of_its_expression():
    def layer(x, weight):
        doubled = weight * 2
        return x @ doubled[70:, 1:].T, x @ doubled[:3, :-1].T

    assert ran(layer, torch.randn(2, 6), torch.randn(80, 7)) == ["fused_matmul"]  # They share it.


def test_an_expression_is_rounded_as_its_tensor_would_be():
    def layer(x, weight):
        return ((x * 1.001).bfloat16() @ weight).float() * 1.001

    assert ran(layer, torch.randn(5, 1), torch.randn(1, 8).bfloat16(), rtol=0, atol=0) == ["fused_matmul"]


def test_an_input_that_changes_before_the_kernel_runs_stays_out_of_the_port():
    def layer(x, weight):
        doubled = x * 2
        x.add_(1)
        return doubled @ (x @ weight)

    ran(layer, torch.randn(4, 4), torch.randn(4, 4))


@pytest.mark.parametrize("queries", [1, 8])
def test_attention_takes_expressions(queries):
    def layer(query, keys, scale, bias, gate):
        values = keys.float() * scale
        return attend(query, values, values, bias > 0) * gate

    keys, bias = torch.randint(-9, 9, (1, 2, 9, 8), dtype=torch.int8), torch.randn(1, 2, queries, 9)
    bias[..., 0] = 1
    query, gate = torch.randn(2, 1, 2, queries, 8)
    assert ran(layer, query, keys, torch.rand(1, 2, 9, 1) / 9, bias, gate) == ["attention"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_reductions_take_expressions(dtype):
    x = torch.randint(-9, 9, (3, 70)).to(dtype)
    assert ran(lambda x: (x > 0).to(dtype).cumsum(1) * x, x) == ["cumsum"]
    assert ran(lambda x: (x * x).sum(1).float().sqrt(), x) == ["reduce"]


@pytest.mark.parametrize("size", [12, 7])
def test_a_users_kernel_takes_expressions(size):
    reverse = wg.load_kernel(ROOT / "examples" / "reverse" / "reverse.json")

    def function(x, y):
        return (reverse(x.float() * 2) > y).long()

    x, y = torch.randint(9, (size,)), torch.randn(size) * 9
    with wg.trace() as calls:
        actual = torch.compile(function, backend="webgpu", dynamic=False)(*to_device((x, y)))
    assert torch.equal(actual.cpu(), (x.flip(0) * 2 > y).long())
    assert [call.op for call in calls] == ["reverse"]


def test_only_the_kernel_that_does_not_fit_is_split(tmp_path):
    manifest = json.loads((ROOT / "specs" / "elementwise.json").read_text())
    for variant in manifest["variants"]:
        variant.setdefault("when", []).append("tensorDtypes.sources | length <= 3")
    (tmp_path / "elementwise.json").write_text(json.dumps(manifest))

    def function(a, b, c, d, e):
        return F.layer_norm(((a @ a).relu() + a).softmax(-1) * 2, (4,)), (a * b * c * d * e).exp()

    args = [torch.randn(4, 4) for _ in range(5)]
    assert ran(function, *args) == ["fused_matmul", "reduce", "reduce", "elementwise"]
    with wg.options(specs=tmp_path):
        assert ran(function, *args) == ["fused_matmul", "reduce", "reduce", "elementwise", "elementwise"]
