import itertools
import random

import pytest
import torch
from support import FLOATS, on_gpu, ops, oracles, random_tensor, scramble
from support.oracles import check_grid_sample

import torch_webgpu_ops as wg

pytestmark = pytest.mark.kernels

MODES, PADDINGS = ["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"]
VECTOR_VARIANTS = {2: "nchw_rank4_channel_vector", 3: "ncdhw_rank5_channel_vector"}


def through_torch(input, grid, *args, **kwargs):
    with wg.options(fallback="allow"), wg.trace() as calls:
        result = ops.grid_sample(input.double(), grid.double(), *args, **kwargs)
    assert calls[0].variant is None
    return result


@pytest.mark.parametrize(
    ("axes", "mode", "padding", "align"), list(itertools.product([2, 3], MODES, PADDINGS, [False, True]))
)
def test_every_choice_matches_torch_on_the_gpu_and_in_the_fallback(axes, mode, padding, align):
    input, grid = torch.randn(2, 2, *(4, 1, 7)[-axes:]), 1.5 * torch.randn(2, *(2, 5, 9)[-axes:], axes)
    choices = {"mode": mode, "padding_mode": padding, "align_corners": align}
    result = on_gpu(ops.grid_sample, input, grid, **choices, variant=VECTOR_VARIANTS[axes])
    check_grid_sample(result, input, grid, **choices)
    exact = oracles.grid_sample(input.double(), grid.double(), **choices)
    torch.testing.assert_close(through_torch(input, grid, **choices), exact)


@pytest.mark.parametrize(("mode", "padding"), list(itertools.product(MODES, PADDINGS)))
@pytest.mark.parametrize("axes", [2, 3])
def test_coordinates_that_are_not_finite_follow_one_rule(axes, mode, padding):
    input = torch.tensor([10.0, 20, 30]).expand(1, 2, *[1] * (axes - 1), 3)
    grid = torch.zeros(1, *[1] * (axes - 1), 4, axes)
    grid[..., 0] = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf])
    expected = {"zeros": [0, 0, 0, 0], "border": [10, 10, 30, 10], "reflection": [10, 10, 10, 10]}[padding]
    on_device = on_gpu(ops.grid_sample, input, grid, mode, padding, variant=VECTOR_VARIANTS[axes])
    for result in (on_device, through_torch(input, grid, mode, padding)):
        assert result[0, 0].flatten().tolist() == pytest.approx(expected, abs=1e-5)


def test_nearest_rounds_ties_to_even():
    input = torch.arange(5.0).view(1, 1, 1, 5)
    grid = torch.tensor([[-0.75, 0], [-0.25, 0], [0.25, 0], [0.75, 0]]).view(1, 1, 4, 2)
    result = on_gpu(ops.grid_sample, input, grid, "NEAREST", "Zeros", True, variant="nchw_rank4")
    assert result.flatten().tolist() == [0, 2, 2, 4]


def test_an_infinite_edge_pixel_does_not_leak_outside():
    input, grid = torch.full((1, 1, 2, 2), torch.inf), torch.full((1, 1, 1, 2), 9.0)
    assert on_gpu(ops.grid_sample, input, grid, variant="nchw_rank4").item() == 0


def test_float16_coordinates_are_widened():
    input, grid = torch.randn(1, 2, 4, 1000).half(), (2 * torch.rand(1, 8, 50, 2) - 1).half()
    check_grid_sample(on_gpu(ops.grid_sample, input, grid, variant=VECTOR_VARIANTS[2]), input, grid)


def test_channels_last_gives_the_same_as_contiguous():
    input, grid = torch.randn(1, 64, 128, 128), torch.randn(1, 16, 16, 2)
    for given in (input, input.to(memory_format=torch.channels_last)):
        check_grid_sample(on_gpu(ops.grid_sample, given, grid, variant=VECTOR_VARIANTS[2]), input, grid)


@pytest.mark.parametrize(("input", "grid"), [((0, 2, 3, 3), (0, 2, 2, 2)), ((1, 0, 3, 3), (1, 2, 2, 2))])
def test_an_empty_result_has_its_shape(input, grid):
    assert on_gpu(ops.grid_sample, torch.randn(input), torch.randn(grid)).shape == (*input[:2], 2, 2)


@pytest.mark.parametrize("seed", range(16))
def test_random_shapes_strides_and_dtypes(seed):
    rng = random.Random(seed)
    axes, dtype, batch = rng.choice([2, 3]), rng.choice(FLOATS), rng.randint(1, 3)
    input = random_tensor([batch, *(rng.randint(1, 9) for _ in range(axes + 1))], dtype)
    grid = random_tensor([batch, *(rng.randint(1, 5) for _ in range(axes)), axes], dtype)
    choices = {"mode": rng.choice(MODES), "padding_mode": rng.choice(PADDINGS)}
    result = on_gpu(ops.grid_sample, scramble(input, rng), scramble(grid, rng), **choices)
    check_grid_sample(result, input, grid, **choices)


@pytest.mark.parametrize(("axes", "mode"), list(itertools.product([2, 3], MODES)))
def test_gradients_match_torch(axes, mode):
    leaves = torch.randn(1, 2, *[4] * axes), torch.randn(1, *[3] * axes, axes)
    leaves = [leaf.requires_grad_() for leaf in leaves]
    result = on_gpu(ops.grid_sample, *leaves, mode, "reflection", variant=VECTOR_VARIANTS[axes])
    grad = torch.randn_like(result)
    expected = torch.autograd.grad(oracles.grid_sample(*leaves, mode, "reflection"), leaves, grad)
    torch.testing.assert_close(torch.autograd.grad(result, leaves, grad), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "axes"), [("bilinear", 2), ("bilinear", 3), ("nearest", 2), ("bicubic", 2)])
@pytest.mark.usefixtures("between_guards")
def test_the_gradients_match_torchs_in_float64(mode, axes, padding):
    device, dtype, align = random.Random(f"{mode}{axes}{padding}").choice(
        list(itertools.product(["cpu", "webgpu"], FLOATS, [False, True]))
    )
    x, grid = (
        torch.randn(2, 3, *[5, 7, 1][:axes]).to(dtype),
        (torch.randn(2, *[3] * axes, axes) * 1.5).to(dtype),
    )
    grad, results = torch.randn(2, 3, *[3] * axes).to(dtype), []
    for function, where in ((ops.grid_sample, device), (torch.nn.functional.grid_sample, torch.float64)):
        pair = [own.to(where, copy=True).requires_grad_() for own in (x, grid)]
        with wg.trace() as calls:
            results.append(
                (torch.autograd.grad(function(*pair, mode, padding, align), pair, grad.to(where)), calls)
            )
    (actual, calls), (exact, _) = results
    assert [call.variant for call in calls if call.op == "grid_sample_gradient"] == ["scatter", "slopes"]
    assert {own.device.type for own in actual} == {device}
    for own, theirs in zip(actual, exact, strict=True):
        torch.testing.assert_close(own.cpu().double(), theirs, rtol=torch.finfo(dtype).eps, atol=2e-5)


@pytest.mark.usefixtures("small_bindings")
def test_the_gradients_of_cubic_volumes_come_in_pieces_and_as_in_the_fallback():
    x, grid, results = torch.randn(3, 2, 9, 10, 11), torch.randn(3, 2, 2, 2, 3), []
    grid[0, 0, 0, :, 0] = torch.tensor([torch.nan, torch.inf])
    for dtype, policy in ((torch.float32, "error"), (torch.float64, "allow")):
        pair = [own.to(dtype, copy=True).requires_grad_() for own in (x, grid)]
        with wg.options(fallback=policy):
            results.append(torch.autograd.grad(ops.grid_sample(*pair, "cubic", "border").sin().sum(), pair))
    torch.testing.assert_close(*results, check_dtype=False, rtol=1e-4, atol=1e-4)
