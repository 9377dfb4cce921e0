import random

import pytest
import torch
from support import FLOATS, broadcast_pair, on_gpu, ops, random_tensor, scramble
from support.oracles import check_add
from support.samples import INTEGERS

import torch_webgpu_ops as wg

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(
    ("a", "b", "dtype", "variant"),
    [
        ((4, 8), (4, 8), torch.float32, "same_shape_vec4"),
        ((4, 8), (), torch.int32, "scalar_b_vec4"),
        ((1, 1), (4, 8), torch.uint8, "scalar_a_vec4"),
        ((3,), (3,), torch.float16, "same_shape_scalar_x4"),
        ((4, 3), (3,), torch.float32, "broadcast_vec4"),
        ((3, 1), (5,), torch.int8, "broadcast"),
        ((512, 256), (256,), torch.int8, "packed_words"),
        ((0, 1), (1,), torch.float32, "scalar_b_vec4"),
    ],
)
def test_shapes_choose_their_variant(a, b, dtype, variant):
    a, b = random_tensor(a, dtype), random_tensor(b, dtype)
    check_add(on_gpu(ops.add, a, b, variant=variant), a, b)


def test_a_storage_offset_is_honoured():
    a, longer = torch.randn(3, 4), torch.randn(9)
    check_add(on_gpu(ops.add, a, longer[4], variant="scalar_b_vec4"), a, longer[4])


def test_a_grid_past_one_axis_folds():
    a, b = random_tensor((65537, 1024), torch.uint8), random_tensor((1024,), torch.uint8)
    with wg.options(variant="broadcast_vec4"):
        assert torch.equal(on_gpu(ops.add, a, b, variant="broadcast_vec4"), a + b)


def test_a_tensor_past_the_smallest_binding_limit_is_not_zeroed():
    a, b = torch.randn(132, 4000, 64), torch.ones(1)
    with wg.options(fallback="allow"):
        assert torch.equal(ops.add(a, b), a + b)


@pytest.mark.parametrize("dtype", FLOATS)
def test_overflow_and_nan_are_as_in_torch(dtype):
    big = torch.finfo(dtype).max
    a = torch.tensor([big, -big, torch.nan, torch.inf], dtype=dtype)
    b = torch.tensor([big, -big, 1, -torch.inf], dtype=dtype)
    torch.testing.assert_close(on_gpu(ops.add, a, b, variant="same_shape_vec4"), a + b, equal_nan=True)


@pytest.mark.parametrize("seed", range(40))
def test_random_shapes_strides_and_dtypes(seed):
    rng = random.Random(seed)
    dtype = rng.choice(FLOATS + INTEGERS)
    a, b = (random_tensor(shape, dtype) for shape in broadcast_pair(rng))
    check_add(on_gpu(ops.add, scramble(a, rng), scramble(b, rng)), a, b)


def test_gradients_sum_over_broadcast_axes():
    a, b = torch.randn(3, 1, requires_grad=True), torch.randn(2, 1, 4, requires_grad=True)
    grad = torch.randn(2, 3, 4)
    ours = torch.autograd.grad(on_gpu(ops.add, a, b, variant="broadcast_vec4"), (a, b), grad)
    torch.testing.assert_close(ours, torch.autograd.grad(a + b, (a, b), grad))
