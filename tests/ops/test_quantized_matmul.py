"""Products with packed weights, against the `gguf` package's decoding."""

import json

import pytest
import torch
import torch.nn.functional as F
from support import check_compiled, check_on_device, on_gpu, ops, oracles, thorough, to_device
from support.samples import BLOCK_FACTORS, packed_weight

import torch_webgpu_ops as wg
from torch_webgpu_ops.ops.gguf_blocks import FORMATS
from torch_webgpu_ops.planner.manifest.catalog import builtin_manifest

pytestmark = pytest.mark.kernels
each_format = pytest.mark.parametrize("format", BLOCK_FACTORS)


@each_format
def test_every_weight_is_decoded_exactly(format):
    weight = packed_weight(format, 5, 768)
    with wg.options(variant="tiled"):
        decoded = on_gpu(ops.quantized_matmul, torch.eye(5), weight, format, transpose=False, variant="tiled")
    torch.testing.assert_close(decoded, oracles.expanded(weight, format), rtol=0, atol=0)


@each_format
def test_one_row(format):
    args = torch.randn(1, 768), packed_weight(format, 11, 768), format.upper(), torch.randn(11)
    oracles.check_quantized_matmul(on_gpu(ops.quantized_matmul, *args, variant="gemv"), *args)


def check_integers_beside_outliers(variant, format, rows, columns, width, group, tiny_at):
    weight, a = packed_weight(format, columns, width), torch.randn(rows, width).bfloat16()
    a[0, 5], a[0, group : 2 * group] = 3e4, 0
    a[-1, tiny_at : tiny_at + group] *= 1e-30
    floats = oracles.expanded(weight, format).double()
    largest = a.double().abs().view(rows, -1, group).amax(-1).repeat_interleave(group, 1)
    with wg.options(variant=variant):
        result = on_gpu(ops.quantized_matmul, a, weight, format, variant=variant)
        oracles.assert_rounded(result, a.double() @ floats.T, a.dtype, largest @ floats.abs().T * 2**-14)
        a[0, 7] = torch.inf
        spoiled = ops.quantized_matmul(a, weight, format)
    assert spoiled[0].isnan().all() and spoiled[1:].equal(result[1:])


@each_format
def test_one_row_as_integers_keeps_its_bound_beside_outliers(format):
    check_integers_beside_outliers("gemv_integer", format, 1, 11, 2304, group=8, tiny_at=2000)


@pytest.mark.parametrize(
    "format", [name if name in ("q4_k", "q6_k", "iq2_s") else thorough(name) for name in BLOCK_FACTORS]
)
def test_many_rows_as_integers_keep_their_bound_beside_outliers(format):
    check_integers_beside_outliers("tiled_integer", format, 67, 70, 512, group=32, tiny_at=128)


@pytest.mark.parametrize(("variant", "rows"), [("gemv_integer", 1), ("tiled_integer", 3)])
@pytest.mark.parametrize("scale", [2.0**-100, 1, 2.0**100])
def test_integers_hold_values_of_one_size_exactly(variant, rows, scale):
    weight, a = packed_weight("q8_0", 4, 32), torch.randint(-127, 128, (rows, 32)).bfloat16() * scale
    with wg.options(variant=variant):
        result = on_gpu(ops.quantized_matmul, a, weight, "q8_0", variant=variant)
    assert result.equal((a.double() @ oracles.expanded(weight, "q8_0").double().T).bfloat16())


def test_many_rows_go_as_integers_only_once_that_is_tuned(tmp_path):
    retuned = {"name": "QuantizedMatMul", "domain": "torch_webgpu_ops", "tunables": {"INTEGER_TILES": True}}
    (tmp_path / "retuned.json").write_text(
        json.dumps(retuned | {"extends": {"manifest": "quantized_matmul"}})
    )
    args = torch.empty(4096, 256).half(), packed_weight("q4_k", 4096, 256), "q4_k"
    usual = wg.explain(ops.quantized_matmul, *args).variant
    with wg.options(specs=tmp_path):
        tuned = wg.explain(ops.quantized_matmul, *args).variant
    assert (usual, tuned) in [("tiled", "tiled_integer"), ("subgroup_matrix", "subgroup_matrix")]


def test_the_tests_know_every_format():
    assert (
        set(BLOCK_FACTORS)
        == set(FORMATS)
        == set(builtin_manifest("quantized_matmul").attributes["format"].values)
    )


@pytest.mark.parametrize("transpose", [True, False])
def test_float64_falls_back_to_the_same_weights(transpose):
    format = "q5_k"
    weight = packed_weight(format, 1031, 256)
    floats = oracles.expanded(weight, format).double()
    floats = floats.T if transpose else floats
    a, bias = torch.randn(2, len(floats)).double(), torch.randn(floats.shape[1]).double()
    with wg.options(fallback="allow"), wg.trace() as calls:
        result = ops.quantized_matmul(a, weight, format, bias, transpose)
    assert [call.variant for call in calls] == [None]
    torch.testing.assert_close(result, a @ floats + bias, rtol=0, atol=1e-11)


@pytest.mark.parametrize("device", ["cpu", "webgpu"])
def test_gradients_run_on_the_packed_weight(device):
    wg.register_device()
    weight, a, bias, grad = (
        packed_weight("q4_k", 12, 256),
        torch.randn(2, 3, 256),
        torch.randn(12),
        torch.randn(2, 3, 12),
    )
    leaves = [value.to(device).requires_grad_() for value in (a, bias)]
    with wg.options(fallback="error"):
        result = ops.quantized_matmul(leaves[0], weight.to(device), "q4_k", leaves[1])
        gradients = torch.autograd.grad(result, leaves, grad.to(device))
    expected = grad @ oracles.expanded(weight, "q4_k"), grad.sum((0, 1))
    torch.testing.assert_close(gradients, expected, check_device=False)


def test_the_gradient_of_a_large_vocabulary_is_split():
    args = torch.randn(1, 140_001), packed_weight("q4_0", 140_001, 32), "q4_0", None, False
    oracles.check_quantized_matmul(on_gpu(ops.quantized_matmul, *args, variant="tiled_splitk"), *args)


def test_the_compiler_fuses_an_activation_and_a_residual():
    def layer(x, weight):
        return F.silu(ops.quantized_matmul(x, weight, "q8_0")) + x

    assert check_compiled(layer, torch.randn(2, 64), packed_weight("q8_0", 64, 64)) == ["quantized_matmul"]


def test_views_of_a_weight_on_the_device():
    weight, a = packed_weight("q4_0", 9, 96), torch.randn(32, 4).T[1:]
    for view in (weight[1:, 18:36], weight[::2, :18], weight.flatten()[18:].view(-1, 18)):
        with wg.options(fallback="error"):
            result = ops.quantized_matmul(*to_device((a, view)), "q4_0").cpu()
        oracles.check_quantized_matmul(result, a, view.contiguous(), "q4_0")


@pytest.mark.parametrize(("rows", "columns", "width"), [(0, 3, 32), (2, 0, 32), (2, 3, 0)])
def test_empty_operands(rows, columns, width):
    a, weight, bias = torch.ones(rows, width), packed_weight("q4_0", columns, width), torch.randn(columns)
    with wg.options(fallback="error"):
        torch.testing.assert_close(ops.quantized_matmul(a, weight, "q4_0", bias), bias.expand(rows, -1))
    check_on_device(ops.quantized_matmul, a, weight, "q4_0", bias)
    with wg.options(fallback="allow"):
        assert ops.quantized_matmul(a.double(), weight, "q4_0").shape == (rows, columns)


def test_vmap_and_autocast():
    a, weight = torch.randn(3, 2, 32), packed_weight("q8_0", 4, 32)
    mapped = torch.vmap(lambda row: ops.quantized_matmul(row, weight, "q8_0"), 1, 1)(a)
    oracles.check_quantized_matmul(mapped.contiguous(), a, weight, "q8_0")
    with torch.autocast("cpu", torch.bfloat16):
        result = ops.quantized_matmul(a, weight, "q8_0")
    oracles.check_quantized_matmul(result, a.bfloat16(), weight, "q8_0")


def test_torch_accepts_its_registration():
    args = torch.randn(3, 32).requires_grad_(), packed_weight("q4_0", 4, 32), "q4_0", torch.randn(4)
    assert set(torch.library.opcheck(ops.quantized_matmul.default, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "q7_k"}, "format is 'q7_k'; expected one of 'q4_0'"),
        ({"format": "q8_0"}, "whole q8_0 blocks of 34 bytes"),
        ({"weight": torch.ones(3, 18)}, "weight is float32"),
        ({"weight": torch.ones(18, dtype=torch.uint8)}, r"weight is uint8 \[18\]"),
        ({"a": torch.ones(2, 64)}, "the inner sizes 64 and 32 must match"),
        ({"a": torch.ones(2, 32).int()}, "a is int32"),
        ({"bias": torch.ones(4)}, r"bias is \[4\]; expected \[3\]"),
    ],
)
def test_a_bad_call_names_its_cause(change, message):
    valid = {"a": torch.ones(2, 32), "weight": packed_weight("q4_0", 3, 32), "format": "q4_0"}
    with pytest.raises(wg.WebGPUError, match=f"quantized_matmul: .*{message}"):
        ops.quantized_matmul(**valid | change)
