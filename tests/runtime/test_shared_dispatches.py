"""Kernels that read one tensor, and need nothing of each other, go to the GPU as one dispatch."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from support import check_compiled, ops
from support.samples import packed_weight

import torch_webgpu_ops as wg
from torch_webgpu_ops.gpu.context import current_gpu
from torch_webgpu_ops.planner.templates.syntax import parse, workgroup_variables
from torch_webgpu_ops.runtime import linking

pytestmark = pytest.mark.kernels
CLOSE = {"rtol": 1e-4, "atol": 1e-3}


def projections(x, *weights):
    return [F.linear(x, weight) + index for index, weight in enumerate(weights)]


@pytest.mark.dawn
@pytest.mark.usefixtures("between_guards")
@pytest.mark.parametrize(("variant", "dtype"), [("gemv", torch.float32), ("gemv_integer", torch.float16)])
def test_products_of_other_formats_and_sizes_share_one(variant, dtype):
    def layer(x, query, key, value, cache):
        cache[3:10] = ops.quantized_matmul(x, value, "iq2_xs")[0]
        return ops.quantized_matmul(x, query, "q4_k").relu(), ops.quantized_matmul(x, key, "mxfp4")

    weights = [
        packed_weight(format, rows, 256) for format, rows in (("q4_k", 21), ("mxfp4", 2), ("iq2_xs", 7))
    ]
    with wg.options(variant=variant):
        ran = check_compiled(layer, torch.randn(1, 256).to(dtype), *weights, torch.zeros(12).to(dtype))
    assert ran.count("quantized_matmul") == 1


@pytest.mark.dawn
@pytest.mark.usefixtures("between_guards")
def test_one_that_needs_only_its_own_elements_of_anothers_result_follows_it():
    def gated(x, gate, up, beside):
        return F.silu(F.linear(x, gate)) * F.linear(x, up), F.linear(x, beside)

    weights = *torch.randn(2, 40, 16), torch.randn(7, 16)
    assert check_compiled(gated, torch.randn(3, 16), *weights, **CLOSE) == ["fused_matmul"]


@pytest.mark.parametrize("moved", [torch.t, lambda y: y[:1], lambda y: y[:, 2:3]], ids=["t", "row", "column"])
def test_one_that_needs_other_elements_waits_for_them(moved):
    def gated(x, gate, up):
        return moved(F.linear(x, gate)) * F.linear(x, up)

    assert len(check_compiled(gated, torch.randn(4, 16), *torch.randn(2, 4, 16), **CLOSE)) > 1


def test_none_overtakes_a_write_to_what_it_reads():
    def layer(x, first, second):
        y = F.linear(x, first)
        second.copy_(y.T.cumsum(0).expand_as(second))
        return y, F.linear(x, second)

    weights = [torch.randn(8, 16) for _ in range(2)]
    assert check_compiled(layer, torch.randn(1, 16), *weights, **CLOSE).count("fused_matmul") == 2


def test_the_devices_limit_on_buffers_holds(monkeypatch):
    profile = current_gpu().profile
    limits = {**profile.limits, "maxStorageBuffersPerShaderStage": 8}
    monkeypatch.setattr(current_gpu(), "profile", dataclasses.replace(profile, limits=limits))
    weights = [torch.randn(rows, 16) for rows in (8, 4, 12, 4)]  # The input is bound once.
    assert check_compiled(projections, torch.randn(2, 16), *weights, **CLOSE) == ["fused_matmul"] * 2


def test_one_past_the_budget_is_cut(monkeypatch):
    monkeypatch.setattr(current_gpu().stream, "budget", 20_000)
    weights = [torch.randn(rows, 16) for rows in (40, 28)]
    assert check_compiled(projections, torch.randn(2, 16), *weights, **CLOSE) == ["fused_matmul"]


def test_members_use_the_same_workgroup_memory_only_if_its_type_is_the_same():
    def form(size, gap=" "):
        text = f"const N ={gap}{size}u; alias Row = array<f32, N>; var<workgroup> sums: Row; fn main() {{}}"
        return workgroup_variables(parse(text, ()))["sums"]

    assert form(4) == form(4, "  /* reformatted */ ") != form(8)


def test_alike_members_declare_their_workgroup_memory_once(monkeypatch):
    shaders, link = [], linking._linked
    monkeypatch.setattr(linking, "_linked", lambda *args: shaders.append(link(*args)) or shaders[-1])
    check_compiled(projections, torch.randn(2, 24), *torch.randn(3, 12, 24), **CLOSE)
    assert [len(workgroup_variables(shader.module)) for shader in shaders] == [1]
