"""Casts to float8 and back have the CPU's bits, and a weight stays in float8 until a product reads it."""

import pytest
import torch
from support import FLOATS, check_compiled, check_on_device, to_device

import torch_webgpu_ops as wg

pytestmark = pytest.mark.parametrize("narrow", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)


def every_value(dtype):
    return torch.arange(256).byte().view(dtype)


@pytest.mark.dawn
@pytest.mark.each_torch
@pytest.mark.parametrize("wide", FLOATS, ids=str)
def test_casts_have_the_cpus_bits(narrow, wide):
    held = every_value(narrow).float().nan_to_num(0).sort().values
    ties = held[:-1] + held.diff() / 2
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).float()
    x = torch.cat(
        [halves, ties.nextafter(ties * 2), ties.nextafter(ties / 2), torch.tensor([1e30, -1e30])]
    ).to(wide)
    check_on_device(lambda x: x.to(narrow).view(torch.uint8), x[~x.isnan()], kernels=["elementwise"])
    check_on_device(lambda x: x.to(wide), every_value(narrow), kernels=["elementwise"], rtol=0, atol=0)
    assert to_device(x[x.isnan()]).to(narrow).float().isnan().all()


def test_moves_keep_every_bit(narrow):
    def moved(x, index):
        return [each.view(torch.uint8) for each in (x[::3].clone(), torch.cat([x, x]), x[index])]

    values = every_value(narrow)
    check_on_device(moved, values, torch.randperm(256)[values.float().isfinite()].remainder(120))


def test_a_compiled_round_trip_rounds(narrow):
    check_compiled(lambda x: (x * 2).to(narrow).float() + 1, torch.randn(300), rtol=0, atol=0)


def test_arithmetic_raises_as_on_the_cpu(narrow):
    with pytest.raises(RuntimeError, match="not implemented"):
        every_value(narrow).to("webgpu").exp()


@pytest.mark.parametrize("rows", [1, 700])
def test_a_product_reads_a_float8_weight(narrow, rows):
    layer, x = torch.nn.Linear(64, 48).to(narrow), torch.randn(rows, 64, requires_grad=True)
    weight, bias = layer.weight.detach().float(), layer.bias.detach().float()
    layer, moved = wg.optimize(layer).float(), x.detach().to("webgpu").requires_grad_()
    with wg.trace() as calls:
        actual = layer(moved)
    expected = torch.nn.functional.linear(x, weight, bias)
    grads = (
        torch.autograd.grad(result.sin().sum(), leaf) for result, leaf in ((actual, moved), (expected, x))
    )
    torch.testing.assert_close((actual, next(grads)), (expected, next(grads)), check_device=False)
    assert layer.state_dict()["weight"].dtype == narrow and [call.op for call in calls] == ["fused_matmul"]
