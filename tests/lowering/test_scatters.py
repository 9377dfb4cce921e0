"""Scatters round once, and take lone and complex values as the CPU does."""

import pytest
import torch
from support import to_device
from support.parity import compare_with_cpu


def test_a_lone_value_is_scattered_by_its_mask(run):
    assert run(torch.masked_scatter, torch.tensor(1.0), torch.tensor(True), torch.tensor([2.0])).item() == 2


def test_a_scattered_product_of_complex_numbers_falls_back():
    def product(x, index):
        return x.scatter_reduce(0, index, x, "prod", include_self=False)

    assert compare_with_cpu(product, torch.tensor([1j, 2 + 1j]), torch.tensor([1, 1]))


def gradient_of(pick):
    def gradient(zeros, index, ones):
        return torch.autograd.grad(pick(zeros := zeros.detach().requires_grad_(), index), zeros, ones)[0]

    return gradient


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "add_up",
    [
        lambda zeros, index, ones: zeros.index_add(0, index, ones),
        lambda zeros, index, ones: zeros.index_put_((index,), ones, accumulate=True),
        lambda zeros, index, ones: zeros.scatter_add(0, index[:, None].expand_as(ones), ones),
        gradient_of(lambda x, index: x.index_select(0, index)),
        gradient_of(lambda x, index: x.gather(0, index[:, None].expand(-1, 3))),
        gradient_of(lambda x, index: x[index]),
    ],
)
def test_a_scattered_sum_is_rounded_once(add_up, dtype):
    arguments = torch.zeros(2, 3, dtype=dtype), torch.ones(3000).long(), torch.ones(3000, 3, dtype=dtype)
    assert add_up(*to_device(arguments)).cpu().equal(torch.tensor([[0.0] * 3, [3000.0] * 3]).to(dtype))
