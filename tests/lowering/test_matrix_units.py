"""Attention and bfloat16 on matrix units, against float64. All run between guard words."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from support import on_gpu, ops, require_variant, to_device
from support.matrix_units import pretend_float32_fragments

import torch_webgpu_ops as wg
from torch_webgpu_ops.gpu.context import current_gpu
from torch_webgpu_ops.planner.manifest.catalog import builtin_manifest

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("between_guards")]


def require(op, variant):
    require_variant(next(own for own in builtin_manifest(op).variants if own.id == variant))


def check_attention(*tensors, variant="subgroup_matrix", **options):
    require("attention", variant)
    exact = F.scaled_dot_product_attention(
        *(t if t.dtype == torch.bool else t.double() for t in tensors), **options
    )
    with wg.trace() as calls, wg.options(variant=variant):
        actual = F.scaled_dot_product_attention(*to_device(tensors), **options)
    assert [call.variant for call in calls] == [variant]
    # The weights are rounded once, and so is the result.
    bound = torch.finfo(torch.float16).eps / 2 * tensors[2].abs().max().item()
    torch.testing.assert_close(
        actual.cpu().double(), exact, rtol=torch.finfo(torch.float16).eps / 2, atol=bound
    )


def halves(*shapes):
    return [torch.randn(shape).half() for shape in shapes]


@pytest.mark.parametrize(
    ("depth", "value_depth"), [(32, 32), (40, 40), (72, 80), (256, 16), (24, 160), (6, 3)]
)
def test_attention_at_each_depth(depth, value_depth):
    tensors = halves((1, 4, 37, depth), (1, 2, 70, depth), (1, 2, 70, value_depth))
    check_attention(*tensors, enable_gqa=True, is_causal=depth % 32 != 0)


@pytest.mark.dawn
def test_attention_where_a_subgroup_may_be_wider_than_it_is(monkeypatch):
    require("attention", "subgroup_matrix")
    profile = current_gpu().profile
    least, most = profile.subgroup_sizes
    monkeypatch.setattr(
        current_gpu(), "profile", dataclasses.replace(profile, subgroup_sizes=(least, 2 * most))
    )
    check_attention(*halves((1, 2, 70, 16), (1, 2, 50, 16), (1, 2, 50, 16)), is_causal=True)


@pytest.mark.dawn
def test_attention_follows_peaks_that_keep_rising():
    query, key, value = halves((2, 1, 40, 32), (2, 1, 200, 32), (2, 1, 200, 32))
    check_attention(query, key * torch.linspace(0.1, 40, 200)[:, None].half(), value)


@pytest.mark.parametrize("variant", ["subgroup_matrix", "tiled"])
@pytest.mark.parametrize("kind", ["bool", "infinite", "lowest"])
def test_attention_with_a_mask_that_hides_whole_tiles(kind, variant):
    query, key, value = halves((2, 1, 150, 16), (2, 1, 230, 16), (2, 1, 230, 16))
    distance = torch.arange(230) - torch.arange(150)[:, None]
    mask = ((distance > 40) & (distance < 45)).repeat(2, 1, 1, 1)
    mask[1, :, :130] = False
    if kind != "lowest":  # No query sees these, and none of their tiles is read.
        value[:, :, :32] = value[:, :, 224:] = 0
    hidden = -math.inf if kind == "infinite" else torch.finfo(torch.float16).min
    mask = mask if kind == "bool" else torch.where(mask, 0, hidden).half()
    check_attention(query * (kind != "lowest"), key, value, mask, variant=variant)
    if kind != "lowest":
        value[:, :, :32] = value[:, :, 224:] = math.nan
        with wg.options(variant=variant):
            assert F.scaled_dot_product_attention(*to_device((query, key, value, mask))).isfinite().all()


@pytest.mark.parametrize("variant", [pytest.param("subgroup_matrix", marks=pytest.mark.dawn), "tiled"])
def test_attention_skips_hidden_tiles_between_seen_ones(variant):
    query, key, value = halves((2, 1, 150, 16), (2, 1, 1288, 16), (2, 1, 1288, 16))
    mask = torch.ones(2, 1, 150, 1288, dtype=torch.bool)
    mask[..., 4:256] = mask[..., 320:1280] = False
    mask[1, :, 5, 140] = True  # No corner of its tile tells of it.
    check_attention(query, key * 4, value, mask, variant=variant)
    value[0, :, 64:256] = value[1, :, 64:128] = value[1, :, 192:256] = value[:, :, 320:1280] = math.nan
    with wg.options(variant=variant):
        assert F.scaled_dot_product_attention(*to_device((query, key, value, mask))).isfinite().all()


def of_wide_range(kind, shape):
    values = torch.randn(shape)
    if kind == "by_row":
        values *= torch.logspace(-15, 15, shape[0])[:, None]
    elif kind == "by_element":
        values *= 10 ** torch.empty(shape).uniform_(-17, 17)
    elif kind in ("huge", "tiny"):
        values *= 1e30 if kind == "huge" else 1e-30
    elif kind == "outlier":
        values[3, 5] = 1e30
    elif kind == "infinite":
        values[3, 5], values[70, 0], values[9, 9] = math.inf, -math.inf, math.nan
    elif kind == "sparse":
        values[:, 5] = values[1] = 0
    return values.bfloat16()


@pytest.mark.parametrize(
    ("variant", "is_transposed"),
    [
        pytest.param("subgroup_matrix_scaled", False, marks=pytest.mark.dawn),
        pytest.param("subgroup_matrix_narrowed", False, marks=pytest.mark.dawn),
        ("subgroup_matrix_scaled_splitk", True),
    ],
)
def test_bfloat16_of_any_range_is_within_its_own_error(variant, is_transposed):
    require("fused_matmul", variant)
    for kinds in [
        ("plain", "plain"),
        ("by_row", "by_row"),
        ("huge", "tiny"),
        ("huge", "huge"),
        ("by_element", "by_element"),
        ("outlier", "sparse"),
        ("sparse", "outlier"),
        ("infinite", "by_element"),
    ]:
        a, b = (of_wide_range(kind, (rows, 520)) for kind, rows in zip(kinds, (72, 80), strict=True))
        if kinds == ("huge", "huge"):
            a, b = a.abs(), b.abs()
        given = (a.T.contiguous().T, b.T.contiguous()) if is_transposed else (a, b.T)
        with wg.options(variant=variant):
            actual = on_gpu(ops.fused_matmul, *given, variant=variant)
        exact, noise = a.double() @ b.double().T, 2.0**-18 * (a.double().abs() @ b.double().abs().T)
        is_near = (actual.double() - exact).abs() <= 1.25 * 2.0**-8 * exact.abs() + noise.nan_to_num(0, 0)
        assert (is_near | torch.isclose(actual, exact.bfloat16(), 0, 0, equal_nan=True)).all(), kinds


@pytest.mark.dawn
def test_attention_in_bfloat16_of_any_range():
    require("attention", "subgroup_matrix_scaled")
    shapes = (2, 2, 37, 14), (2, 1, 50, 14), (2, 1, 50, 10)
    mask, ramp = torch.arange(50) != 7, torch.logspace(-12, 12, 10)
    for name, change, is_exact in [
        ("plain", lambda q, k, v: (q, k, v), False),
        ("far from 1", lambda q, k, v: (q * 1e-9, k * 1e9, v * 1e-8), False),
        ("zeros", lambda q, k, v: (q * 0, k, v), False),
        ("too far", lambda q, k, v: (q * 1e-30, k * 1e30, v), True),
        ("by column", lambda q, k, v: (q, k, v * ramp), True),
        ("hidden outlier", lambda q, k, v: (q, k.index_fill(2, torch.tensor(7), 1e11), v), True),
        ("hidden infinity", lambda q, k, v: (q, k.index_fill(2, torch.tensor(7), math.inf), v), True),
    ]:
        tensors = [tensor.bfloat16() for tensor in change(*map(torch.randn, shapes))]
        results = {}
        for variant in ("subgroup_matrix_scaled", "tiled"):
            with wg.options(variant=variant), wg.trace() as calls:
                moved = to_device((*tensors, mask))
                results[variant] = F.scaled_dot_product_attention(*moved, enable_gqa=True).cpu()
            assert [call.variant for call in calls] == [variant]
        assert results["subgroup_matrix_scaled"].equal(results["tiled"]) == is_exact or name == "zeros", name
        query, key, value = (tensor.double() for tensor in tensors)
        exact = F.scaled_dot_product_attention(query, key[:, :, mask], value[:, :, mask], enable_gqa=True)
        bound = 2.0**-8 * exact.abs() + 2.0**-11 * value.abs().amax((0, 1, 2))
        assert ((results["subgroup_matrix_scaled"] - exact).abs() <= bound).all(), name


def test_float32_fragments_take_bfloat16_and_attention_exactly(monkeypatch):
    pretend_float32_fragments(monkeypatch)
    a, b = of_wide_range("by_element", (20, 40)), torch.eye(40).flip(0)[:, :24].bfloat16()
    assert on_gpu(ops.fused_matmul, a, b, variant="subgroup_matrix").equal(a.flip(1)[:, :24])
    query, key, value = torch.randn(1, 2, 37, 20), torch.randn(1, 2, 40, 20), torch.randn(1, 2, 40, 22) * 1e20
    key *= torch.linspace(0.1, 20, 40)[:, None]  # The peaks keep rising.
    tensors = [tensor.bfloat16() for tensor in (query, key, value)]
    with wg.trace() as calls:
        actual = F.scaled_dot_product_attention(*to_device(tensors), is_causal=True)
    assert [call.variant for call in calls] == ["subgroup_matrix"]
    exact = F.scaled_dot_product_attention(*(tensor.double() for tensor in tensors), is_causal=True)
    torch.testing.assert_close(actual.cpu().double(), exact, rtol=2.0**-8, atol=1e15)
