"""A program serves other scalars, offsets, lengths and seeds, and checks each of them again."""

import json
import math
import random
from itertools import repeat

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, ops, thorough, to_device
from support.exact_ops import BINARY, UNARY

import torch_webgpu_ops as wg
from torch_webgpu_ops.cache import Cache
from torch_webgpu_ops.gpu import uniforms
from torch_webgpu_ops.gpu.context import current_gpu
from torch_webgpu_ops.runtime import program_cache

attend = F.scaled_dot_product_attention
CHANGING = {
    "scalar": lambda x, n: x[0, 0] * (n + 0.5) + n,
    "scalar tensor": lambda x, n: x[0, 0] * torch.tensor(n / 8),
    "alpha": lambda x, n: torch.addmm(x[0, 0, :8], x[0, 0, :8], x[0, 1, :8], alpha=n / 8, beta=n / 4),
    "fill": lambda x, n: x[0, 0].masked_fill(x[0, 1] > n / 100, n).clamp(-n / 9, n / 9),
    "offset": lambda x, n: x.flatten()[n : n + 16] + x[0, 0].narrow(0, n, 1)[:, 0],
    "keys": lambda x, n: attend(x[:, :, :1], x[:, :, :n], x[:, :, 1 : n + 1], scale=1 / n),
    "cache": lambda x, n: torch.cat([x[:, :, :n], x[:, :, -1:]], 2),
    "rows": lambda x, n: F.linear(F.rms_norm(x[:, :, :n], (8,)), x[0, 0, :5]).softmax(-1).cumsum(2),
    "range": lambda x, n: x[0, 0, torch.arange(n, device=x.device) + 2].sum(0),
}


# Torch's own tracer fixes the floats of the others, and compiles again for each.
COMPILED = ["scalar", "offset", "cache", "rows", "range"]


@pytest.mark.parametrize(("name", "compiled"), [*zip(CHANGING, repeat(False)), *zip(COMPILED, repeat(True))])
def test_new_numbers_make_no_new_program(name, compiled, programs_made):
    torch.compiler.reset()
    function, x, counts = CHANGING[name], torch.randn(1, 2, 99, 8), []
    run = torch.compile(function, backend="webgpu", dynamic=True) if compiled else function
    for n in range(36, 52):  # Each alignment comes up, and is then known.
        torch.testing.assert_close(run(x.to("webgpu"), n).cpu(), function(x, n), rtol=1e-4, atol=1e-4)
        counts.append(len(programs_made))
    assert 0 < counts[8] == counts[-1]


def test_ops_on_cpu_tensors_share_a_program_too(programs_made):
    for rows in range(33, 45):
        a, b = torch.randn(rows, 8), torch.randn(8, 40)
        torch.testing.assert_close(ops.fused_matmul(a, b, rows / 8), a @ b * (rows / 8), rtol=1e-5, atol=1e-4)
    assert len(programs_made) == 2


@pytest.mark.parametrize("warm_up", [0, 4])
def test_an_adamw_step_under_a_schedule_lowers_nothing_after_the_second(warm_up, programs_made):
    def train(device):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.GELU(), torch.nn.Linear(8, 3)).to(device)
        optimizer, x = torch.optim.AdamW(model.parameters(), 0.05), torch.randn(4, 6).to(device)
        rate = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9 ** max(step - warm_up, 0))
        for _ in range(9):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            rate.step()
            yield len(programs_made), [parameter.detach().cpu().clone() for parameter in model.parameters()]

    counts, weights = zip(*train("webgpu"), strict=True)
    assert 0 < counts[1] == counts[-1]
    torch.testing.assert_close(weights[-1], list(train("cpu"))[-1][1], rtol=1e-4, atol=1e-4)


def test_a_hundred_draws_are_one_submit():
    torch.webgpu.empty_cache()  # Or the pool may give idle buffers back meanwhile, and wait for that.
    before = current_gpu().stream.submits
    draws = [torch.rand(64, device="webgpu") for _ in range(100)]
    draws[-1].cpu()
    assert current_gpu().stream.submits == before + 1
    assert len({draw[0].item() for draw in draws}) == 100


def test_a_compiled_graph_draws_what_eager_mode_does_within_its_replay(programs_made):
    def noisy(x):
        wholes = torch.randint(3, 9, x.shape, device=x.device)
        return (
            x * 2
            + torch.rand_like(x) * wholes
            + torch.randn(x.shape, device=x.device) * x.clone().uniform_(2, 3)
        )

    torch.compiler.reset()
    run, x, counts = torch.compile(noisy, backend="webgpu"), torch.ones(32, device="webgpu"), []
    for seed in range(5):
        torch.manual_seed(seed)
        expected = noisy(x).cpu()
        torch.manual_seed(seed)
        before = current_gpu().stream.submits
        actual = run(x)
        assert current_gpu().stream.submits == before + 1
        torch.testing.assert_close(actual.cpu(), expected)
        counts.append(len(programs_made))
    assert counts[2] == counts[-1]


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x, n: x.to(torch.int8).fill_(n), [1, 5, 127], 128),
        (lambda x, n: x.half().masked_fill(x > 0, n), [1.5, 2.5, 3.5], 1e9),
        (lambda x, n: x[:8].add_(x[n : n + 8]), [8, 12, 16, 20], 4),
        (lambda x, n: x[:9] + x[: max(n, 1)].view(-1, 1).t(), [9, 1, 9], 7),
        (lambda x, n: x[:n].view(-1, 4) @ x[: n // 2].view(4, -1)[: 3 if n > 30 else 4], [8, 16, 24], 32),
        (lambda x, n: x.view(4, 16).sum(n), [0, 1, -1], 2),
        (lambda x, n: x[:n].amax(0), [5, 6, 7], 0),
        (lambda x, n: x.long() ** n, [2, 3, 5], -1),
        (lambda x, n: x.as_strided((8,), (1,), n) + 1, [1, 2, 56], 57),
    ],
)
def test_a_bad_number_raises_after_good_ones(function, good, bad):
    x = torch.randn(64)
    for n in good:
        torch.testing.assert_close(function(x.to("webgpu"), n).cpu(), function(x.clone(), n))
    with pytest.raises((RuntimeError, IndexError)) as expected:
        function(x.clone(), bad)
    with wg.options(fallback="allow"), pytest.raises(expected.type):
        function(x.to("webgpu"), bad)


@pytest.mark.parametrize(
    ("function", "numbers"),
    [
        (torch.pow, [1.7, 2.3, 0.5, 2.0, 0.0, -0.5, 1.0, 3.0, -1.0, 4.4]),
        (torch.mul, [1.5, 2.5, 0.0, -0.0, math.inf, math.nan, 1e60, 1, True, 2**40]),
        (lambda x, n: torch.add(x, x, alpha=n), [2.0, 3.0, 1.0, 0.0, 2, 1]),
        (
            lambda x, n: torch.addmm(x[:6].log(), x.view(2, 6)[:, :2], x.view(2, 6), beta=n),
            [2.0, 3.0, 0.0, 1.0],
        ),
        (lambda x, n: x.long() + n, [5, 6, 2**32, -(2**63), 2**63 - 1, -1]),
        (lambda x, n: x.view(3, 4).tril(n), [0, 1, 2, 99, -99, -1]),
    ],
)
def test_a_special_number_gets_its_own_treatment_after_ordinary_ones(function, numbers):
    x = torch.tensor([-2.0, -1.0, -0.0, 0.0, 0.5, 1.0, 3.0, 9.0, 1e-3, -7.5, 2.0, 4.0])
    for n in numbers:
        actual, expected = function(x.to("webgpu"), n).cpu(), function(x, n)
        torch.testing.assert_close(actual, expected, equal_nan=True, rtol=1e-5, atol=1e-6)
        assert function is not torch.mul or torch.equal(
            *(t.nan_to_num().signbit() for t in (actual, expected))
        )


@pytest.mark.parametrize("device", ["cpu", "webgpu"])
def test_a_manifest_sees_each_value_in_its_guards_uniforms_and_text(device, tmp_path):
    manifest = json.loads((ROOT / "examples" / "scale" / "scale.json").read_text())
    manifest["name"] = f"Guarded{device}"
    manifest["attributes"] |= {"times": {"default": 1}, "baked": {"default": 0}}
    manifest["variants"][0]["when"].append("attrs.factor < 4")
    manifest["bindings"]["params"]["struct"].append({"name": "times", "type": "u32", "value": "attrs.times"})
    template = (ROOT / "examples" / "scale" / "scale.wgsl.jinja").read_text()
    (tmp_path / "guarded.json").write_text(json.dumps(manifest))
    (tmp_path / "scale.wgsl.jinja").write_text(
        template.replace("params.factor", "params.factor * f32(params.times) + {{ attrs.baked }}.0")
    )
    kernel, x = wg.load_kernel(tmp_path / "guarded.json"), torch.ones(8, device=device)
    for factor, times, baked in [(1.5, 2, 0), (2.5, 3, 0), (3.5, 4, 1), (4.5, 5, 2), (2.0, 6, 3)]:
        with wg.trace() as calls:
            assert kernel(x, factor=factor, times=times, baked=baked)[0] == factor * times + baked
        assert calls[0].variant == ("vec4" if factor < 4 else "scalar")
    with pytest.raises(wg.NoVariantError, match="times is -1"):
        kernel(x, factor=2.0, times=-1, baked=3)


def random_layout(rng, shape):
    """Small whole numbers, so that results are exact."""
    order = rng.sample(range(3), 3) if rng.random() < 0.3 else [0, 1, 2]
    step, offset = rng.choice([1, 1, 1, 2]), rng.choice([0, 0, 1, 4, 64, 67])
    store = torch.randint(-5, 6, (math.prod(shape) * step + offset,)).float()
    view = store[offset::step].view([shape[axis] for axis in order])
    return view.permute([order.index(axis) for axis in range(3)])


def random_function(rng):
    def random_step():
        unary, binary, axis = rng.choice(UNARY), rng.choice(BINARY), rng.randrange(3)
        return rng.choice(
            [
                lambda x, y, s, k: unary(x) * s,
                lambda x, y, s, k: binary(x, y),
                lambda x, y, s, k: binary(x, x.amax(axis, True)) - k,
                lambda x, y, s, k: torch.cat([x, y.expand_as(x)], axis).narrow(
                    axis, min(k, x.shape[axis]), x.shape[axis]
                ),
                lambda x, y, s, k: x.clamp(-3, 3) @ y.expand_as(x).sign().mT @ x.sign(),
                lambda x, y, s, k: x.clamp(-9, 9).cumsum(axis).flip(axis),
                lambda x, y, s, k: (
                    x.clone().add_(y, alpha=k).transpose(0, axis).contiguous().transpose(0, axis)
                ),
                lambda x, y, s, k: torch.where(x > s, x.sum(axis, True), y),
            ]
        )

    steps = [random_step() for _ in range(rng.randint(2, 4))]

    def function(x, y, scalar, whole):
        for step in steps:
            x = step(x, y, scalar, whole)
        return x

    return function


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("seed", [1, 2, 4, *map(thorough, [0, 3, 5, 6, 7])])
def test_one_program_with_changing_numbers_and_layouts_equals_the_cpu(seed, compiled, programs_made):
    torch.compiler.reset()
    rng, reused = random.Random(seed), 0
    function = random_function(rng)
    run = torch.compile(function, backend="webgpu", dynamic=True) if compiled else function
    for call in range(24):
        if call % 6 == 0:
            layouts, is_broadcast = rng.getrandbits(32), [rng.random() < 0.2 for _ in range(3)]
        shape = [
            rng.choice([2, 3, 5, 6, 7] if compiled else [1, 2, 3, 4, 5, 8]) + 9 * axis for axis in range(3)
        ]
        other = [1 if is_one else size for size, is_one in zip(shape, is_broadcast, strict=True)]
        own = random.Random(layouts)
        args = random_layout(own, shape), random_layout(own, other), rng.randint(-4, 4) / 2, rng.randint(2, 4)
        before = len(programs_made)
        actual, expected = run(*to_device(args)), function(*args)
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)
        reused += len(programs_made) == before
    assert reused


def test_the_cache_is_bounded_and_keeps_what_is_in_use(monkeypatch, programs_made):
    monkeypatch.setattr(program_cache, "CACHE", cache := Cache(16))
    x = torch.ones(4, device="webgpu")
    for number in range(200):
        result = (x + x) * (number + 0.5) * (number + 0.5)
    assert result[0] == 2 * 199.5**2
    assert len(cache) + len(cache.old) <= 32 and len(programs_made) <= 6


def test_uniforms_stay_right_across_their_pages(monkeypatch):
    monkeypatch.setattr(uniforms, "_SIZE", 4096)
    x = torch.ones(4, device="webgpu")
    results = [x * (number % 50 + 0.25) for number in range(150)]
    assert torch.stack(results)[:, 0].tolist() == [number % 50 + 0.25 for number in range(150)]
    monkeypatch.undo()
    current_gpu().stream._uniforms.page = uniforms._Page(current_gpu().native)
