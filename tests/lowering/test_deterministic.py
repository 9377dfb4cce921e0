"""Under `torch.use_deterministic_algorithms`, a scatter does not depend on the order of its terms."""

import math

import pytest
import torch
from support import check_compiled, check_on_device, to_device

import torch_webgpu_ops as wg


@pytest.fixture(autouse=True)
def _deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def summed(index, terms):
    return terms.new_ones(7, 3).index_add_(0, index, terms)


@pytest.mark.parametrize(
    "function", [summed, torch.compile(summed, backend="webgpu")], ids=["eager", "compiled"]
)
def test_a_sum_is_the_same_in_any_order(function):
    index, order = torch.randint(6, (3000,)), torch.randperm(3000)
    terms = torch.randn(3000, 3) * torch.tensor([1e-20, 1, 1e30])
    first, second = (function(*to_device((index[at], terms[at]))).cpu() for at in (order, order.flip(0)))
    assert torch.equal(first, second)
    torch.testing.assert_close(first, summed(index, terms.double()).float(), rtol=1e-6, atol=0)
    torch.use_deterministic_algorithms(False)
    assert not torch.equal(function(*to_device((index, terms))).cpu(), first)


def test_infinities_and_nans_add_up():
    terms = torch.tensor([[math.inf, math.inf, 3e38], [1, -math.inf, 3e38], [math.nan, 2e-30, 0]])
    check_on_device(summed, torch.tensor([0, 0, 1]), terms)


@pytest.mark.parametrize("check", [check_on_device, check_compiled])
def test_the_last_of_several_stores_wins(check):
    index, values = torch.randint(5, (5000,)), torch.randn(5000)
    check(lambda index, values: values.new_zeros(6).scatter(0, index, values), index, values, rtol=0, atol=0)


def test_a_scattered_product_is_left_to_the_cpu():
    x, index = to_device((torch.ones(3), torch.tensor([0, 0, 1])))
    with pytest.raises(wg.NoVariantError, match="not repeatable"):
        x.scatter_reduce(0, index, x, "prod")
