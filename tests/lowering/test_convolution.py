"""Convolutions and their gradients match float64, in every variant and form. All run between guard words."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import require_variant, thorough, to_device

import torch_webgpu_ops as wg
from torch_webgpu_ops.planner.manifest.catalog import builtin_manifest

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("between_guards")]


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def check(x, weight, bias, *options, gradients=True):
    """Small whole numbers make every sum exact. Gives the variants of the convolution kernel that ran."""

    def run(x, weight, bias):
        y = torch.convolution(x, weight, bias, *options)
        wanted = [gradients, gradients, gradients and bias is not None]
        sizes = None if bias is None else bias.shape
        grad = (y.float() % 5 - 2).to(y.dtype) if y.is_cpu else run.grad.to(y.device, y.dtype)
        run.grad = grad
        results = torch.ops.aten.convolution_backward(grad, x, weight, sizes, *options, wanted)
        return y, *(result for result, is_wanted in zip(results, wanted, strict=True) if is_wanted)

    exact = run(*(None if t is None else t.double() for t in (x, weight, bias)))
    with wg.trace() as calls:
        actual = run(*to_device((x, weight, bias)))
    for ours, theirs in zip(actual, exact, strict=True):
        torch.testing.assert_close(
            ours.cpu(), theirs.to(x.dtype), rtol=0, atol=0, msg=lambda m: f"{options} {m}"
        )
    return [call.variant for call in calls if call.op == "convolution"]


def whole(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape).to(dtype)


@pytest.mark.parametrize(
    "is_last", [pytest.param(False, marks=pytest.mark.dawn), True], ids=["channels_first", "channels_last"]
)
@pytest.mark.parametrize(
    "variant",
    [
        thorough(own) if own.id.startswith("subgroup") and own.id.endswith("splitk") else own
        for own in builtin_manifest("convolution").variants
    ],
    ids=lambda variant: variant.id,
)
def test_each_variant(variant, is_last):
    require_variant(variant)
    dtype = torch.bfloat16 if "scaled" in variant.id else torch.float16
    is_depthwise = variant.id == "depthwise"
    x, weight = whole(2, 16, 9, 7, dtype=dtype), whole(16, 1 if is_depthwise else 8, 3, 2, dtype=dtype)
    options = [1, 2], [1, 1], [2, 1], False, [0, 0], 16 if is_depthwise else 2
    with wg.options(variant=variant.id):
        ran = check(
            channels_last(x) if is_last else x, weight, whole(16, dtype=dtype), *options, gradients=is_last
        )
    assert set(ran) == {variant.id}


@pytest.mark.parametrize("seed", range(36))
def test_any_geometry(seed):
    rng = random.Random(seed)
    axes, groups, transposed = 1 + seed % 3, rng.choice([1, 1, 2, 4]), seed % 2 == 1
    kernel, stride, dilation = (
        [rng.choice(own) for _ in range(axes)] for own in ([1, 2, 3], [1, 2, 3], [1, 1, 2])
    )
    padding = [rng.randrange(3) for _ in range(axes)]
    extra = [rng.randrange(step) * transposed for step in stride]
    own, made = rng.choice([1, 3, 4]), rng.choice([1, 2, 12])
    x = whole(rng.choice([1, 3]), groups * own, *(rng.randint(5, 7) for _ in range(axes)))
    weight = whole(*((groups * own, made) if transposed else (groups * made, own)), *kernel)
    x, weight = (rng.choice([tensor, channels_last(tensor)]) for tensor in (x, weight))
    bias = rng.choice([None, whole(groups * made)])
    assert check(x, weight, bias, stride, padding, dilation, transposed, extra, groups)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(1, 4, 41, 32), (5, 4, 9, 32)], ids=str)
def test_images_past_one_binding(shape, transposed, small_bindings):
    options = [1 + transposed] * 2, [2, 1], [2, 1], transposed, [0, 0], 1
    assert len(check(whole(*shape), whole(4, 4, 3, 3), whole(4), *options)) > 3


def test_the_windows_are_never_written_out():
    x, weight = to_device((channels_last(whole(2, 8, 32, 32)), channels_last(whole(8, 8, 7, 7))))
    with wg.trace() as calls:
        F.conv2d(x, weight, padding=3)
    assert [call.op for call in calls] == ["convolution"]


@pytest.mark.parametrize("is_last", [False, True], ids=["channels_first", "channels_last"])
@pytest.mark.parametrize(("sizes", "taps"), [((9, 14), (4, 3)), ((7,), (2,)), ((2, 5, 4), (2, 2, 1))])
def test_patches_of_few_channels_go_to_a_plain_product(sizes, taps, is_last):
    x, axes = whole(2, 3, *sizes), len(sizes)
    options = list(taps), [0] * axes, [1] * axes, False, [0] * axes, 1
    assert not check(
        channels_last(x) if is_last else x, whole(5, 3, *taps), whole(5), *options, gradients=False
    )


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_shader_with_four_blocks_of_uniforms(has_bias):
    """Mamba's second token. Mesa 22 crashes on such a shader, unless the fourth is bound as storage."""
    bias = whole(160) if has_bias else None
    assert check(whole(1, 160, 5), whole(160, 1, 4), bias, [1], [0], [1], False, [0], 160)
