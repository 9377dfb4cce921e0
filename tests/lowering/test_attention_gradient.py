"""Attention's gradient and dropout, by tiles, against torch in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import to_device

import torch_webgpu_ops as wg
from torch_webgpu_ops.lowering.aten.nn import attention_products

pytestmark = pytest.mark.kernels


def gradients(function, tensors, grad, **options):
    tensors = [own.detach().requires_grad_() for own in tensors]
    result = function(*tensors, **options)
    return result.detach(), *torch.autograd.grad(result, tensors, grad.to(result))


def hiding_a_row():
    mask = torch.rand(2, 1, 70, 37) < 0.7
    mask[0, 0, 1] = False
    return mask


@pytest.mark.usefixtures("between_guards")
@pytest.mark.parametrize(
    ("dtype", "shapes", "make_options"),
    [
        (
            torch.float32,
            [(1, 2, 67, 6), (1, 2, 130, 6), (1, 1, 130, 3)],
            lambda: {"is_causal": True, "scale": 2},
        ),
        (
            torch.float16,
            [(2, 4, 70, 16), (2, 2, 37, 16), (2, 2, 37, 40)],
            lambda: {"attn_mask": hiding_a_row()},
        ),
        (torch.bfloat16, [(2, 3, 8), (2, 33, 8), (2, 33, 8)], lambda: {"attn_mask": torch.randn(3, 33) * 9}),
    ],
    ids=["causal", "grouped", "biased"],
)
@pytest.mark.dawn
def test_the_gradients_match_float64(dtype, shapes, make_options):
    tensors, options = (
        [torch.randn(shape).to(dtype) for shape in shapes],
        make_options() | {"enable_gqa": True},
    )
    grad = torch.randn(*shapes[0][:-1], shapes[2][-1]).to(dtype)
    with wg.trace() as calls:
        actual = gradients(F.scaled_dot_product_attention, to_device(tensors), grad, **to_device(options))
    wide = {k: v.double() if torch.is_tensor(v) and v.is_floating_point() else v for k, v in options.items()}
    exact = gradients(F.scaled_dot_product_attention, [own.double() for own in tensors], grad, **wide)
    assert [call.variant for call in calls if call.op == "attention_gradient"] == ["tiled"] * 3
    for own, theirs in zip(actual[1:], exact[1:], strict=True):
        torch.testing.assert_close(own.cpu().double(), theirs, rtol=torch.finfo(dtype).eps, atol=5e-5)


@pytest.mark.parametrize(
    ("dtype", "size", "is_causal"),
    [(torch.float32, 1, True), (torch.float16, 1e-3, False), (torch.bfloat16, 1, True)],
)
def test_deep_heads_go_through_products_in_parts(dtype, size, is_causal, monkeypatch):
    monkeypatch.setattr(attention_products, "_MOST_SCORES", 2 * 128 * 132)
    tensors = [
        torch.randn(2, heads, rows, depth).to(dtype)
        for heads, rows, depth in ((2, 136, 8), (1, 132, 8), (1, 132, 260))
    ]
    options = (
        {"is_causal": True}
        if is_causal
        else {"attn_mask": torch.rand(2, 1, 136, 132) < torch.arange(136)[:, None] / 99}
    )
    grad, options = (torch.randn(2, 2, 136, 260) * size).to(dtype), options | {"enable_gqa": True}
    with wg.trace() as calls:
        actual = gradients(F.scaled_dot_product_attention, to_device(tensors), grad, **to_device(options))
    assert [call.op for call in calls if call.op not in ("elementwise", "reduce")] == ["fused_matmul"] * 4 * 7
    exact = gradients(F.scaled_dot_product_attention, [own.double() for own in tensors], grad, **options)
    for ours, theirs in zip(actual, exact, strict=True):  # The weights and their slopes are rounded too.
        bound = max(torch.finfo(dtype).eps, 2e-6) * theirs.abs().max().item()
        torch.testing.assert_close(ours.cpu().double(), theirs, rtol=0, atol=bound)


@pytest.mark.parametrize("way", ["eager", "compiled", "twice differentiable"])
def test_dropout_drops_the_same_weights_on_the_way_back(way):
    """With the identity for values, the result is the weights."""
    tensors, grad = (
        [torch.randn(2, 2, 70, 8), torch.randn(2, 2, 40, 8), torch.eye(40)],
        torch.randn(2, 2, 70, 40),
    )
    tensors[2] = tensors[2].repeat(2, 2, 1, 1)

    def attend(*tensors):
        return F.scaled_dot_product_attention(*tensors, dropout_p=0.3)

    moved = [own.requires_grad_() for own in to_device(tensors)]
    with wg.trace() as calls:
        result = (torch.compile(attend, backend="webgpu") if way == "compiled" else attend)(*moved)
    actual = torch.autograd.grad(result, moved, to_device(grad), create_graph=way.startswith("twice"))
    kept = result.cpu() != 0
    exact = gradients(lambda q, k, v: (q @ k.mT / math.sqrt(8)).softmax(-1) * kept / 0.7 @ v, tensors, grad)
    torch.testing.assert_close((result, *actual), exact, check_device=False, rtol=1e-4, atol=1e-5)
    assert ("attention_dropout", "tiled") in [(call.op, call.variant) for call in calls]
    assert kept.float().mean() == pytest.approx(0.7, abs=0.02)
    for axis in range(4):
        assert (kept == kept.roll(1, axis)).float().mean() == pytest.approx(0.58, abs=0.03)
    assert not torch.equal(attend(*moved).cpu() != 0, kept)


def test_the_scores_are_never_held():
    tensors = [torch.randn(1, 1, 1024, 8, device="webgpu") for _ in range(4)]
    torch.webgpu.reset_peak_memory_stats()
    before = torch.webgpu.memory_allocated()
    gradients(F.scaled_dot_product_attention, tensors[:3], tensors[3], is_causal=True, dropout_p=0.1)
    assert torch.webgpu.max_memory_allocated() - before < 1024**2 // 4


def test_a_mask_has_a_gradient():
    tensors, grad = [*torch.randn(3, 1, 2, 5, 8), torch.randn(2, 5, 5)], torch.randn(1, 2, 5, 8)
    actual, expected = (
        gradients(F.scaled_dot_product_attention, t, grad) for t in (to_device(tensors), tensors)
    )
    torch.testing.assert_close(actual, expected, check_device=False)


@pytest.mark.usefixtures("small_bindings")
def test_the_cpu_takes_over_what_the_kernels_refuse():
    tensors, grad = list(torch.randn(3, 1, 1, 700, 8)), torch.randn(1, 1, 700, 8)
    with wg.options(fallback="allow"), wg.trace() as calls:
        actual = gradients(F.scaled_dot_product_attention, to_device(tensors), grad)
    assert ("attention_backward", None) in [(call.op, call.variant) for call in calls]
    torch.testing.assert_close(
        actual, gradients(F.scaled_dot_product_attention, tensors, grad), check_device=False
    )
