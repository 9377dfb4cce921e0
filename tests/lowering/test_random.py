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
    "rrelu": lambda x: F.rrelu(x - 1, training=True),
    "gamma": lambda x: torch._standard_gamma(x + 0.3),
    "poisson": lambda x: torch.poisson(x + 25.5) + torch.rand_like(x),
}


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", DRAWS)
def test_draws_follow_the_cpus_distribution_and_the_seed(name, is_compiled):
    x, draws = torch.zeros(50_000), []
    draw = torch.compile(DRAWS[name], backend="webgpu") if is_compiled else DRAWS[name]
    draw(x.to("webgpu"))  # Torch 2.11 traces a gamma draw by making one.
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


def shares_below(draws, points):
    return torch.searchsorted(draws.double().sort().values, points, right=True) / len(draws)


@pytest.mark.parametrize(
    ("kind", "parameters"),
    [
        *((torch.distributions.Gamma, (shape, 1.0)) for shape in (0.05, 1.0, 7.5, 1e6)),
        *((torch.distributions.Beta, pair) for pair in ((0.3, 2.0), (40.0, 9.0))),
        *((torch.distributions.Poisson, (rate,)) for rate in (0.0, 0.7, 9.9, 10.0, 3e6)),
        *(
            (torch.distributions.Binomial, pair)
            for pair in ((5.0, 0.3), (1e6, 2e-6), (45.0, 0.75), (1e7, 0.4), (9.0, 1.0))
        ),
    ],
)
def test_draws_by_rejection_follow_the_cpus(kind, parameters):
    ours = kind(*torch.tensor(parameters, device="webgpu")).sample([60_000]).cpu()
    theirs = kind(*torch.tensor(parameters, dtype=torch.float64)).sample([60_000])
    points = theirs[:500].clamp(min=1e-30)
    assert (shares_below(ours, points) - shares_below(theirs, points)).abs().max() < 0.012


def test_a_gamma_draws_gradient_keeps_its_quantile():
    shapes = torch.tensor([0.05, 0.5, 1.0, 3.0, 40.0, 2e3, 1e5]).repeat(30)
    x = torch._standard_gamma(shapes).clamp(min=1e-20)
    a, step, density = (
        shapes.double(),
        shapes.double().sqrt() * 1e-3,
        torch.distributions.Gamma(shapes.double(), 1),
    )
    rise = (torch.igamma(a + step, x.double()) - torch.igamma(a - step, x.double())) / (2 * step)
    actual = torch._standard_gamma_grad(shapes.to("webgpu"), x.to("webgpu")).cpu()
    torch.testing.assert_close(actual, (-rise / density.log_prob(x).exp()).float(), rtol=2e-3, atol=0)


def test_a_dirichlet_draws_gradient_is_that_of_its_mean():
    shapes = torch.tensor([0.4, 3.0, 25.0], device="webgpu", requires_grad=True)
    (actual,) = torch.autograd.grad(
        torch.distributions.Dirichlet(shapes).rsample([40_000])[:, 1].mean(), shapes
    )
    torch.testing.assert_close(
        actual, *torch.autograd.grad(shapes[1] / shapes.sum(), shapes), rtol=0.02, atol=0
    )


def test_a_negative_rate_raises():
    with pytest.raises(ValueError, match="Poisson rate"):
        torch.poisson(torch.tensor([1.0, -1], device="webgpu")).cpu()
