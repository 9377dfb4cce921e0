"""Float64 runs in kernels with the CPU's bits, so a table makes no round trip. The rest falls back."""

import math

import pytest
import torch
from support import check_compiled, check_on_device, to_device

import torch_webgpu_ops as wg

EDGES = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    2.0,
    -3.0,
    2.5,
    3.5,
    -0.3,
    10.0,
    1e22,
    2.0**52 + 1,
    709.0,
    -745.0,
    math.pi,
]
EDGES += [1e-40, 3.4028235677973366e38, 1e-310, 5e-324, 1.7e308, -1e300, math.inf, -math.inf, math.nan]


def values():
    spread = torch.randn(150).double().mul(5).exp() * torch.randn(150).sign()
    any_bits = torch.randint(-(2**63), 2**63 - 1, (80,)).view(torch.float64)
    return torch.cat([torch.tensor(EDGES, dtype=torch.float64), spread, any_bits])


@pytest.mark.dawn
@pytest.mark.kernels
def test_arithmetic_and_conversions_are_exact():
    def function(x, whole):
        y = x[:, None]
        pairs = x + y, x - y, x * y, x / y, x.maximum(y), x < y, x == y
        fitting = x.clamp(-1e18, 1e18).nan_to_num()
        return *pairs, x.floor(), x.ceil(), x.round(), x.float().double(), fitting.long(), whole.double()

    check_on_device(function, values(), torch.randint(-(2**63), 2**63 - 1, (99,)), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["sqrt", "exp", "log", pytest.param("sin", marks=pytest.mark.dawn), "cos"])
def test_a_function_is_within_the_last_digit(name):
    check_on_device(getattr(torch, name), values(), kernels=["elementwise"], rtol=2.3e-16, atol=5e-324)


def test_powers_have_their_edges_and_are_exact_where_they_can_be():
    check_on_device(lambda x: x[:, None] ** x, values()[:100], rtol=2e-15, atol=5e-324)
    bases, exponents = torch.arange(1, 13).double(), torch.arange(13).double()
    check_on_device(
        lambda a, b: (a[:, None] ** b, (a * a) ** (a * 0 + 0.5)), bases, exponents, rtol=0, atol=0
    )


def rotary(positions):
    frequencies = 1.0 / 10000 ** (torch.arange(0, 56, 2, dtype=torch.float64, device=positions.device) / 56)
    angles = torch.outer(positions, frequencies)
    return angles.cos().repeat_interleave(2, dim=1, output_size=56).float(), angles.sin().float()


def complex_rotary(positions):
    angles = (
        positions.double()[:, None]
        @ torch.logspace(0, -4, 8, dtype=torch.float64, device=positions.device)[None]
    )
    return (torch.polar(torch.ones_like(angles), angles) * positions.view(-1, 1)).to(torch.complex64)


def windows(like):
    makers = torch.hann_window, torch.hamming_window, torch.blackman_window, torch.bartlett_window
    tables = [make(400, dtype=torch.float64, device=like.device) for make in makers]
    return [
        (table + 1).float()
        for table in (*tables, torch.fft.fftfreq(9, dtype=torch.float64, device=like.device))
    ]


def timesteps(like):
    betas = torch.linspace(0.00085**0.5, 0.012**0.5, 1000, dtype=torch.float64, device=like.device) ** 2
    kept = (1 - betas).cumprod(0)
    return (
        ((1 - kept) / kept).sqrt().flip(0).float(),
        (betas.cumsum(0) / betas.sum()).float(),
        betas.softmax(0).float(),
    )


@pytest.mark.parametrize("table", [rotary, complex_rotary, windows, timesteps])
def test_a_table_has_the_cpus_bits_once_narrowed(table):
    check_on_device(table, torch.arange(0.0, 130_000, 997), rtol=0, atol=0)


def test_a_compiled_table_joins_the_replay():
    assert set(check_compiled(lambda x: rotary(x + 1)[1] * 2, torch.arange(9.0), rtol=0, atol=0)) == {
        "elementwise"
    }


def test_reductions_keep_all_digits():
    x = torch.randn(3, 700).double() + 1e3
    check_on_device(lambda x: (x.sum(1), x.mean(), x.max(0)[:], x.var(1)), x, rtol=1e-12, atol=0)


@pytest.mark.parametrize(
    "function",
    [
        torch.erf,
        torch.atan,
        lambda x: x % 0.3,
        lambda x: x.div(0.3, rounding_mode="floor"),
        lambda x: x.sort().values,
        lambda x: torch.layer_norm(x, [9]),
        lambda x: x.index_add(0, (x > 0).long(), x),
        lambda x: x.index_put(((x > 0).long(),), x, accumulate=True),
        lambda x: torch.complex(x, x).log(),
        torch.fft.rfft,
    ],
)
def test_what_has_no_kernel_falls_back_and_is_not_narrowed(function):
    x = torch.randn(9, dtype=torch.float64)
    with wg.options(fallback="allow"), wg.trace() as calls:
        torch.testing.assert_close(function(to_device(x)).cpu(), function(x), rtol=1e-14, atol=0)
    assert None in [call.variant for call in calls]
