import random

import pytest
import torch
from support import broadcast_pair, on_gpu, ops, random_tensor, scramble
from support.oracles import check_bitshift
from support.samples import INTEGERS, shift_amounts

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(
    ("dtype", "value", "amount", "direction", "expected"),
    [
        (torch.uint32, 129, 32, "LEFT", 0),
        (torch.uint8, 129, 8, "LEFT", 0),
        (torch.uint8, 129, 1, "left", 2),
        (torch.int8, -128, 8, "RIGHT", -1),
        (torch.int32, -5, -1, "Right", -1),
        (torch.int32, 5, -1, "LEFT", 0),
        (torch.int64, 1, 2**32, "LEFT", 0),
        (torch.int64, 3, 63, "LEFT", -(2**63)),
    ],
)
def test_edge_amounts(dtype, value, amount, direction, expected):
    x, y = torch.full((5,), value, dtype=dtype), torch.full((5,), amount, dtype=dtype)
    assert on_gpu(ops.bitshift, x, y, direction, variant="broadcast").tolist() == [expected] * 5


@pytest.mark.parametrize("seed", range(40))
def test_random_shapes_strides_and_dtypes(seed):
    rng = random.Random(seed)
    dtype, direction = rng.choice(INTEGERS), rng.choice(["LEFT", "RIGHT"])
    shapes = broadcast_pair(rng)
    x, y = random_tensor(shapes[0], dtype), shift_amounts(shapes[1], dtype)
    check_bitshift(on_gpu(ops.bitshift, scramble(x, rng), scramble(y, rng), direction), x, y, direction)
