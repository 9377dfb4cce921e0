"""Complex numbers are pairs of reals to the kernels. OpInfo's samples test each op."""

import math

import pytest
import torch
from support import check_compiled, check_on_device, to_device


def randn(*shape):
    return torch.randn(shape, dtype=torch.complex64)


def test_a_complex_rotary_embedding_is_one_dispatch():
    def rotate(x, turns):
        return (
            torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * turns)
            .flatten(-2)
            .to(x)
        )

    x, turns = torch.randn(2, 5, 3, 16).half(), randn(5, 1, 8).sgn()
    assert check_compiled(rotate, x, turns) == ["elementwise"]


def test_conjugates_fuse_when_compiled():
    assert check_compiled(lambda a, b: (a * b.conj()).conj().imag + 1, randn(7), randn(7)) == ["elementwise"]


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a.mH @ b.conj(),
        lambda a, b: torch.addmm(a.conj(), b.mH, a, beta=2j, alpha=0.5 - 1j),
        lambda a, b: (a.clone().conj().addmm_(a, b.conj()), a[0].conj().vdot(b[1].conj())),
        lambda a, b: (c := a.clone(), c.conj().copy_(b), c[0].conj().mul_(b[1]), c[1].conj().imag.add_(1))[0],
        lambda a, b: a.clone().conj().copy_(b.conj().imag),
        lambda a, b: torch.linalg.solve_triangular(a.mH + 9, b.conj(), upper=True),
        lambda a, b: torch.linalg.svdvals(a.mH),
        lambda a, b: torch.cat([a.conj(), b]).conj().cumsum(0),
    ],
)
def test_a_lazy_conjugate_counts(function, run):
    a, b = randn(4, 4), randn(4, 4)
    torch.testing.assert_close(run(function, a, b), function(a, b), check_device=False)


@pytest.mark.parametrize("name", "sqrt log log1p asin acos acosh asinh atan atanh angle".split())
def test_the_sign_of_a_zero_picks_the_side_of_a_cut(name):
    parts = torch.tensor([0.0, -0.0, 0.5, -0.5, 3.0, -3.0])
    check_on_device(getattr(torch, name), torch.complex(parts[:, None], parts))


def test_huge_and_tiny_numbers_do_not_overflow_on_the_way():
    x = torch.cat([randn(9) * 1e30, randn(9) * 1e-30])
    check_on_device(lambda x: (x.abs(), x / x.roll(1).sgn(), 1 / x, x.sqrt(), x.log()), x, rtol=2e-6, atol=0)


def test_a_changing_number_is_not_confused_with_an_earlier_one():
    x = torch.ones(2, dtype=torch.complex64)
    for number in (complex(-4, 0.0), complex(-4, -0.0), 2.0, 3.0, 4, 5, 1j, complex(math.nan, 1)):
        check_on_device(lambda x, number=number: (x.clone().fill_(number).sqrt(), x * number), x)


def test_draws_have_both_parts():
    x = torch.view_as_real(torch.randn(40_000, dtype=torch.complex64, device="webgpu")).cpu()
    torch.testing.assert_close(x.T.cov(), torch.eye(2) / 2, atol=0.02, rtol=0)


class Spectral(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.modes, self.mix = torch.nn.Parameter(randn(3, 3, 4, 4) / 3), torch.nn.Conv2d(3, 3, 1)

    def forward(self, x):
        spectrum = torch.fft.rfft2(x)
        kept = torch.zeros_like(spectrum)
        kept[:, :, :4, :4] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, :4, :4], self.modes)
        return torch.nn.functional.gelu(torch.fft.irfft2(kept, x.shape[2:]) + self.mix(x))


@pytest.mark.each_torch
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_a_fourier_neural_operator_trains_as_on_the_cpu(is_compiled):
    def trained(x):
        torch.manual_seed(0)
        model = torch.nn.Sequential(Spectral(), Spectral()).to(x.device)
        forward = torch.compile(model, backend="webgpu") if is_compiled and not x.is_cpu else model
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)
        for _ in range(3):
            optimizer.zero_grad()
            (forward(x) - x.roll(1, 3)).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return model.state_dict()

    x = torch.randn(2, 3, 12, 10)
    torch.testing.assert_close(trained(to_device(x)), trained(x), check_device=False)
