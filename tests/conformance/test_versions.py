"""A short set for each release of torch, and the calls in which releases differ."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import check_on_device

import torch_webgpu_ops as wg

pytestmark = pytest.mark.each_torch


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_two_linear_layers_take_a_training_step(is_compiled):
    stock = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.GELU(), torch.nn.Linear(5, 3))
    moved, x = copy.deepcopy(stock).to("webgpu"), torch.randn(2, 4, 6)
    torch.compiler.reset()
    for model, inputs in ((stock, x), (torch.compile(moved) if is_compiled else moved, x.to("webgpu"))):
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        model(inputs).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(moved.state_dict(), stock.state_dict(), check_device=False)


def test_an_op_without_a_kernel_falls_back():
    x = torch.rand(3, dtype=torch.float64)
    with wg.options(fallback="allow"), wg.trace() as calls:
        assert x.to("webgpu").erf().cpu().equal(x.erf())
    assert [call.variant for call in calls] == [None]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32], ids=str)
@pytest.mark.parametrize(
    "clamp",
    [
        lambda x, least, most: x.clamp(max=most),
        lambda x, least, most: x.clamp(least, most),
        lambda x, least, most: x.clone().clamp_min_(least),
        lambda x, least, most: x.clamp_max(most),
        F.hardtanh,
    ],
)
def test_bounds_past_the_dtype_do_as_on_this_cpu(clamp, dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    x = torch.tensor([low, 0, 100, high], dtype=dtype)
    for bounds in ((5, high + 1), (low - 1, 50), (-5, 2 * high), (high + 2, high + 9), (low - 9, low - 2)):
        try:
            clamp(x, *bounds)
        except RuntimeError:
            with pytest.raises(RuntimeError) as caught:
                clamp(x.to("webgpu"), *bounds)
            assert not isinstance(caught.value, wg.WebGPUError)
        else:
            check_on_device(lambda x, bounds=bounds: clamp(x, *bounds), x)


def test_ldexp():
    x = torch.tensor([1.5, -3e-30, 3e30, 0.0, 1.0, 1.0, torch.inf])
    check_on_device(torch.ldexp, x, torch.tensor([3, 200, -200, 999, 128, -999, -999]), rtol=0, atol=0)
    check_on_device(torch.ldexp, x, torch.linspace(-4, 4, 7))
    check_on_device(lambda x, twos: x.clone().ldexp_(twos), x.half(), torch.arange(7, dtype=torch.int32))


@pytest.mark.parametrize("arguments", [(0,), (1,), (8,), (9, False), (400, True, 5.0), (33, False, 30.0)])
def test_kaiser_window(arguments):
    check_on_device(lambda device: torch.kaiser_window(*arguments, device=device), "cpu")


def test_special_values_do_as_on_this_cpu():
    aten, x = torch.ops.aten, torch.tensor([torch.nan])
    check_on_device(lambda x: aten.elu_backward(torch.ones_like(x), 1, 1, 1, False, x), x)
    check_on_device(lambda x: aten.hardtanh_backward(torch.ones_like(x), x, -1, 1), x)
    check_on_device(torch.angle, torch.tensor([-0.0, 0.0, -1.0]))
