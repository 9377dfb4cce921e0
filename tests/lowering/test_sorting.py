"""`sort`, `topk` and `multinomial` on the device."""

import math

import pytest
import torch
from support import DEVICE_DTYPES, check_compiled, check_on_device, random_tensor

import torch_webgpu_ops as wg

pytestmark = pytest.mark.kernels
EXACT = {"rtol": 0, "atol": 0}


def both_ways(x):
    return x.sort(stable=True)[:], x.sort(stable=True, descending=True)[:]


@pytest.mark.parametrize("dtype", [dtype for dtype in DEVICE_DTYPES if dtype != torch.uint32], ids=str)
def test_sorting_is_stable_in_every_dtype(dtype):
    x = random_tensor((2, 700), dtype).repeat(1, 3)
    check_on_device(both_ways, x, kernels=["merged_tiles"] * 2, **EXACT)


@pytest.mark.usefixtures("between_guards")
@pytest.mark.parametrize("shape", [(1,), (300, 3), (5, 1024), (3, 1025), (2, 8193), (70_001,)])
def test_rows_around_the_sizes_of_tiles_and_rounds(shape):
    variant = "one_tile" if shape[-1] <= 1024 else "merged_tiles"
    check_on_device(lambda x: x.sort(stable=True)[:], torch.randn(shape), kernels=[variant], **EXACT)


def test_nan_is_the_largest_and_zeros_are_equal():
    x = torch.tensor([math.nan, 0.0, -0.0, math.inf, -math.nan, -math.inf, 1e-42, 0.0, -1e-42, 3.0])
    check_on_device(lambda x: [order for _, order in both_ways(x)], x)


@pytest.mark.usefixtures("between_guards")
@pytest.mark.parametrize(("length", "k"), [(9, 9), (9, 1), (66_000, 50), (9000, 1500), (1030, 1029)])
def test_topk(length, k):
    x = torch.randperm(2 * length).view(length, 2).float()
    check_on_device(lambda x: (x.topk(k, 0)[:], x.T.topk(k, largest=False)[:]), x, **EXACT)


def test_empty_and_scalar_tensors():
    check_on_device(
        lambda x: (x.topk(0)[:], x[:0].sort()[:], x[0, 0].sort()[:], x.T[:0].argsort()), torch.rand(2, 3)
    )


def test_the_gradient_of_topk_stays_on_the_device():
    check_on_device(
        lambda x: torch.autograd.grad(x.requires_grad_().topk(2).values.sum(), x), torch.rand(3, 7)
    )


@pytest.mark.parametrize("length", [300, 3000])
def test_a_tensor_is_sorted_onto_itself(length):
    def into_out(x):
        return torch.sort(x, out=(x, torch.empty_like(x, dtype=torch.int64)))[:]

    check_on_device(into_out, torch.randperm(length).float(), **EXACT)
    check_compiled(lambda x: x.copy_(x.sort().values), torch.randperm(length).float())


def test_the_softmax_of_one_row_joins_its_topk():
    assert check_compiled(lambda x: x.softmax(-1).topk(4)[:], torch.randn(1, 128)) == ["sort"]


def test_work_before_a_sort_joins_it():
    assert check_compiled(lambda x: (x * 2).exp().argsort(), torch.randn(3, 40)) == ["sort"]


@pytest.mark.parametrize("replacement", [True, False])
def test_multinomial_follows_the_weights(replacement):
    weights, draws = torch.tensor([1.0, 0, 2, 5]), 40_000
    if replacement:
        pairs = weights.to("webgpu").multinomial(2 * draws, True).cpu().view(-1, 2)
        second = (weights / 8).expand(4, 4)
    else:
        pairs = weights.to("webgpu").expand(draws, 4).multinomial(2).cpu()
        second = weights * (1 - torch.eye(4)) / (8 - weights[:, None])
    seen = (pairs[:, 0] * 4 + pairs[:, 1]).bincount(minlength=16).view(4, 4) / draws
    expected = weights[:, None] / 8 * second
    assert torch.equal(seen == 0, expected == 0)
    torch.testing.assert_close(seen, expected, rtol=0, atol=0.008)


def test_unlikely_categories_of_a_large_vocabulary_stay_unlikely():
    weights = torch.full((1 << 17,), 1e-20).index_fill(0, torch.tensor([77]), 1)
    assert weights.to("webgpu").multinomial(400, True).tolist() == [77] * 400


def test_a_seed_repeats_the_draws_eager_and_compiled():
    def draw(logits):
        return logits.softmax(-1).multinomial(1)

    logits, draws = torch.randn(50, 30).to("webgpu"), []
    for function, seed in ((draw, 1), (torch.compile(draw, backend="webgpu"), 1), (draw, 2)):
        torch.manual_seed(seed)
        draws.append(function(logits).tolist())
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("row", [[1, -1, 1], [1, math.nan, 1], [math.inf, 1, 1], [0, 0, 0]])
def test_bad_weights_raise_at_the_next_read(row, count):
    weights = torch.tensor([[1.0, 2, 3], row]).to("webgpu")
    with pytest.raises(wg.WebGPUError, match="multinomial: a row has"):
        weights.multinomial(count).cpu()


def test_too_many_samples_raise_as_on_the_cpu():
    with pytest.raises(RuntimeError, match="without replacement"):
        torch.ones(3, device="webgpu").multinomial(4)
