"""One op, called again and again with other sizes, offsets, strides and aliasing, does as on the CPU.

A program serves many calls, so a number that was taken for granted shows only in a later one.
"""

import random

import pytest
import torch
import torch.nn.functional as F
from support.parity import Mismatch, compare_with_cpu

pytestmark = pytest.mark.kernels


def rows(x, y):
    return (y[:, 0].abs() * 7).long() % len(x)


# Each takes two matrices of one shape.
FAMILIES = {
    "add": lambda x, y: x + y,
    "in_place": lambda x, y: x.mul_(y),
    "copy": lambda x, y: x.copy_(y),
    "out": lambda x, y: torch.sub(x, 1.5, out=y),
    "cast": lambda x, y: (x.to(torch.int8), y > x),
    "where": lambda x, y: x.masked_fill_(y > 0, len(x)),
    "cat": lambda x, y: torch.cat([x, y], 1),
    "pad": lambda x, y: F.pad(x, (len(y) % 3, 1)).flip(0).roll(len(y) // 2, 1),
    "triangle": lambda x, y: x.tril(len(y) % 4 - 1),
    "sum": lambda x, y: (x.sum(0), y.amax(1)),
    "argmax": lambda x, y: x.gather(1, x.argmax(1, keepdim=True)),
    "softmax": lambda x, y: x.softmax(len(y) % 2),
    "norm": lambda x, y: F.layer_norm(x.float(), x.shape[1:], y[0].float()),
    "scan": lambda x, y: x.cumsum(len(y) % 2),
    "sort": lambda x, y: x.sort(stable=True),
    "gather": lambda x, y: x[rows(x, y)],
    "scatter": lambda x, y: x.index_add(0, rows(x, y), y),
    "select": lambda x, y: x[y > 0],
    "product": lambda x, y: x @ y.T,
    "linear": lambda x, y: F.linear(x, y, y[:, 0]),
    "attention": lambda x, y: F.scaled_dot_product_attention(
        x[None] / 4, y[None] / 4, y[None], is_causal=True
    ),
    "convolution": lambda x, y: F.conv1d(x[None].float(), y[None, :, :3].float(), padding=1).contiguous(),
    "pooling": lambda x, y: F.max_pool2d(x[None], 2, ceil_mode=True).contiguous(),
    "resizing": lambda x, y: F.interpolate(x[None].float(), len(y) + 1, mode="linear").contiguous(),
    "lists": lambda x, y: torch._foreach_add([x, y], 2.5),
    "custom": lambda x, y: torch.ops.webgpu.add(x, y) if not x.is_cpu else (x + y).contiguous(),
}


def matrix_in(storage, shape, rng):
    step, gap = rng.choice([1, 1, 2]), rng.choice([0, 0, 1, 4])
    strides = rng.choice(
        [(shape[1] * step + gap, step)] * 3 + [(step, shape[0] * step + gap)] * 2 + [(0, step)]
    )
    return storage.as_strided(shape, strides, rng.choice([0, 0, 1, 3, 4, 64]))


def arguments(rng, dtype, writes):
    shape = [rng.choice([1, 2, 3, 4, 8, 9, 32, 33, 70]) for _ in range(2)]
    first, second = (torch.randint(-8, 9, (12_000,)).to(dtype) / 4 for _ in range(2))
    x, sharing = matrix_in(first, shape, rng), rng.random()
    if sharing < 0.1:
        return x, x
    if sharing < 0.3:
        # What the CPU writes over operands with gaps depends on its order, so those are only read.
        if writes:
            count = shape[0] * shape[1]
            return first[:count].view(shape), first[rng.choice([1, count]) :][:count].view(shape)
        return x, matrix_in(first, shape, rng)
    return x, matrix_in(second, shape, rng)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_call_does_as_on_the_cpu(family, request):
    rng, calls = random.Random(family), request.config.getoption("--repeats")
    dtypes = [torch.float32, torch.float16] if calls > 50 else [rng.choice([torch.float32, torch.float16])]
    for _ in range(calls):
        x, y = arguments(rng, rng.choice(dtypes), family in ("in_place", "copy", "out"))
        try:
            compare_with_cpu(FAMILIES[family], x, y)
        except Mismatch as fault:
            fault.add_note(str([(t.dtype, t.shape, t.stride(), t.storage_offset()) for t in (x, y)]))
            raise
