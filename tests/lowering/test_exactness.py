"""Small inputs that GPU arithmetic gets wrong, with their right results, eager and compiled."""

import math

import pytest
import torch
import torch.nn.functional as F


def test_exact_answers_are_exact(run):
    k = torch.arange(-126.0, 128)
    assert run(lambda k: (2.0**k).log2().long(), k).tolist() == k.tolist()
    assert run(torch.exp2, k).tolist() == [2.0**power for power in k.tolist()]
    assert run(torch.log10, torch.tensor([10.0**power for power in range(-30, 31)])).tolist() == list(
        range(-30, 31)
    )
    assert run(torch.pow, torch.tensor([9.0, 49, 16, 3]), torch.tensor([0.5, 0.5, 0.25, 15])).tolist() == [
        3,
        7,
        2,
        3**15,
    ]


def test_a_product_is_rounded_only_after_its_addend(run):
    addend, x = torch.tensor([-60000.0]).half(), torch.full((1, 2, 2), 200.0).half()
    assert run(torch.baddbmm, addend, x, x).flatten().tolist() == [20000] * 4
    assert run(torch.addmm, addend, x[0], x[0]).flatten().tolist() == [20000] * 4
    assert run(torch.addmv, addend, x[0], x[0, 0]).tolist() == [20000] * 2
    assert run(F.conv1d, x[:, :1], x[:, :1], addend).item() == 20000


def test_statistics_do_not_cancel(run):
    x = torch.full((1, 2, 5000), 1234.567)
    for function in (lambda x: F.layer_norm(x, [5000]), lambda x: F.group_norm(x, 1), torch.var, torch.std):
        assert run(function, x).abs().max().item() == 0


def test_float_algebra_is_not_simplified(run):
    x = torch.tensor([math.inf, math.nan, 1])
    results = run(lambda x: (x - x, x * 0, x / x - 1, x + -x, (x + 1) - x - 1), x)
    torch.testing.assert_close([result.cpu() for result in results], [x - x] * 5, equal_nan=True)
    edges = torch.tensor([0.0, -0.0, -math.inf, math.nan])
    for result in run(lambda x: (x / x, -x / x, x // x, x % x, x.fmod(x), x * x.reciprocal()), edges):
        assert result.isnan().all()
    assert run(lambda x, y: (x + y) - y, torch.ones(1), torch.tensor([1e10])).item() == 0


def test_a_bessel_function_keeps_the_sign_of_a_zero_and_its_phase(run):
    result = run(torch.special.bessel_j1, torch.tensor([-0.0, 0.0])).cpu()
    assert result.tolist() == [0, 0] and result.signbit().tolist() == [True, False]
    far = torch.tensor([-(2.0**31)])
    assert run(torch.special.bessel_j1, far).item() == pytest.approx(
        torch.special.bessel_j1(far.double()), 1e-3
    )
