"""Seeded random programs of elementwise ops, views, reductions and in-place writes."""

import random

import pytest
import torch
from support import check_compiled, check_on_device, to_device
from support.exact_ops import BINARY, UNARY

import torch_webgpu_ops as wg
from torch_webgpu_ops.compiler.replay.runner import Conventions, Replay


def broadcasts_to(a, b):
    return a.dim() <= b.dim() and all(x in (1, y) for x, y in zip(a.shape[::-1], b.shape[::-1], strict=False))


def random_step(rng, values):
    """A function from the values so far to a new one. All are small whole numbers, so results are exact."""
    i = rng.choice([-1, -1, rng.randrange(len(values))]) % len(values)
    x, binary, unary = values[i], rng.choice(BINARY), rng.choice(UNARY)
    j = rng.choice([index for index, other in enumerate(values) if broadcasts_to(other, x)])
    steps = [lambda v: unary(v[i]), lambda v: binary(v[i], v[j]), lambda v: binary(v[j], v[i])]
    is_writable = all(stride or size == 1 for size, stride in zip(x.shape, x.stride(), strict=True))
    if is_writable:
        steps += [lambda v: v[i].add_(v[j].clone()), lambda v: v[i].copy_(unary(v[j]).clone())]
    if x.dim():
        a, b, keep = rng.randrange(x.dim()), rng.randrange(x.dim()), rng.random() < 0.6
        start, stride = rng.randrange(x.shape[a]), rng.choice([1, 1, 2])
        steps += [
            lambda v: v[i].transpose(a, b),
            lambda v: v[i][(slice(None),) * a + (slice(start, None, stride),)],
            lambda v: v[i].select(a, start),
            lambda v: (v[i] + 0).flatten(min(a, b), max(a, b)).clone(),
            lambda v: v[i].sum(a, keep).clamp(-99, 99),
            lambda v: v[i].amax(sorted({a, b}), keep),
            lambda v: binary(v[i], v[i].amin(a, True)),
            lambda v: v[i].flip(a),
            lambda v: v[i].argmax(a, keep).float(),
        ]
        if x.numel() < 200:
            steps += [
                lambda v: torch.cat([v[i], unary(v[i])], a),
                lambda v: v[i].unsqueeze(a).expand(*v[i].shape[:a], 2, *v[i].shape[a:]) * 1,
            ]
        if x.dim() > 1:
            steps += [lambda v: v[i].clamp(-3, 3) @ v[i].sign().mT]
    return rng.choice(steps)


def random_program(seed):
    rng = random.Random(seed)
    shape = [rng.choice([2, 3, 4, 4, 8]) for _ in range(3)]
    inputs = [torch.randint(-5, 6, shape[skip:]).float() for skip in (0, rng.randrange(3))]
    values, steps = [tensor.clone() for tensor in inputs], []
    for _ in range(rng.randint(5, 18)):
        steps.append(random_step(rng, values))
        values.append(steps[-1](values))
    returned = [-1, *rng.sample(range(len(values)), rng.randint(0, 2))]

    def program(*args):
        values = list(args)
        for step in steps:
            values.append(step(values))
        return [values[index] for index in returned]

    return program, inputs


@pytest.mark.parametrize("seed", range(40))
def test_compiled_and_eager_equal_the_cpu(seed):
    program, inputs = random_program(seed)
    check_compiled(program, *(tensor.clone() for tensor in inputs), rtol=0, atol=0)
    check_on_device(program, *inputs, rtol=0, atol=0)


def replayed(function, *args):
    """Returns the kernels of a replay, whose graph has the in-place ops that torch.compile would rewrite."""
    replay = Replay(lambda _, state: function(*(x + 0 for x in state)), torch.nn.Identity(), Conventions({}))
    moved = list(to_device(args))
    with wg.trace() as calls, torch.no_grad():
        actual = replay.run(moved)
    expected = function(*(x + 0 for x in args))
    torch.testing.assert_close(actual, expected, check_device=False, rtol=0, atol=0)
    return [call.op for call in calls]


@pytest.mark.parametrize("seed", range(40, 70))
def test_a_replay_equals_the_cpu(seed):
    program, inputs = random_program(seed)
    assert replayed(program, *inputs)


def test_a_temporary_that_is_changed_in_place_fuses_as_a_new_one_would():
    def shares(x):
        top = x.topk(2).values
        top /= top.sum(-1, keepdim=True)
        return [top * 2]

    assert replayed(shares, torch.tensor([[1.0, 3, 0, 1]])) == ["sort", "reduce"]
