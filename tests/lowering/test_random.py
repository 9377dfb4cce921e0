"""Each random op follows the seed, and the distribution that it has on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torch_webgpu_ops as wg

DRAWS = {
    "dropout": lambda x: F.dropout(x + 1, 0.33) + torch.rand_like(x),
    "bernoulli": lambda x: torch.bernoulli(x + 0.23) + torch.rand_like(x),
    "exponential": lambda x: x.clone().exponential_(3),
    "cauchy": lambda x: x.clone().cauchy_(1, 2),
    "geometric": lambda x: x.clone().geometric_(0.2) + torch.rand_like(x),
    "log_normal": lambda x: x.clone().log_normal_(0, 0.5),
    "normal": lambda x: torch.normal(x + 3, 2.0),
}


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", DRAWS)
def test_draws_follow_the_cpus_distribution_and_the_seed(name, is_compiled):
    x, draws = torch.zeros(50_000), []
    draw = torch.compile(DRAWS[name], backend="webgpu") if is_compiled else DRAWS[name]
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(draw(x.to("webgpu")).cpu())
    assert draws[0].equal(draws[1]) and not draws[0].equal(draws[2])
    ranks = torch.searchsorted(DRAWS[name](x).sort().values, draws[0].sort().values)
    assert (ranks - torch.arange(len(x))).abs().max() < 0.015 * len(x)  # Kolmogorov and Smirnov's distance.


def test_a_permutation_has_each_number_once_and_in_any_place():
    firsts = torch.stack([torch.randperm(5, device="webgpu") for _ in range(60)]).cpu()
    assert firsts.sort().values.eq(torch.arange(5)).all()
    assert F.one_hot(firsts).sum(0).min() > 0


def test_a_chance_past_one_is_reported():
    torch.bernoulli(torch.tensor([0.5, 1.5], device="webgpu"))
    with pytest.raises(wg.WebGPUError, match="probability"):
        wg.synchronize()


@pytest.mark.parametrize("draw", [lambda v: F.dropout(v, 0.5), lambda v: torch.rand_like(v) * v])
def test_a_checkpoint_sees_the_same_random_numbers_twice(run, draw):
    x = torch.ones(64, device="webgpu", requires_grad=True)
    with wg.options(fallback="allow"):
        y = run(lambda: checkpoint(lambda v: draw(v) * v, x, use_reentrant=False))
        y.sum().backward()
    assert x.grad.tolist() == (2 * y).tolist() and len(set(y.tolist())) > 1
