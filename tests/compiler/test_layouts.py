"""The compiler keeps channels last between convolutions, and nobody outside can tell."""

import pytest
import torch
import torch.nn.functional as F
from support import to_device
from support.parity import compare_with_cpu

import torch_webgpu_ops as wg


def twice(x, w):
    return F.conv2d(F.conv2d(x, w, padding=1).relu(), w, padding=1)


def with_aliases(x, w):
    y = twice(x, w)
    return y, y[:, 1:], y.flatten(2)


def written_back(x, w):
    x.copy_(twice(x, w))


@pytest.mark.parametrize(
    "function",
    [
        twice,
        with_aliases,
        written_back,
        lambda x, w: twice(x, w).as_strided((5, 3), (7, 2), 4) + 1,
        lambda x, w: twice(x, w).view(2, -1) @ x.view(2, -1).T,
        lambda x, w: F.conv1d(F.conv1d(x[..., 0], w[..., 0]).relu(), w[..., 1]),
        lambda x, w: torch.cat([twice(x, w), x], 1).transpose(1, 3),
    ],
)
def test_results_have_the_cpus_strides_and_aliases(function):
    assert compare_with_cpu(function, torch.randn(2, 4, 6, 5), torch.randn(4, 4, 3, 3), is_compiled=True)


def test_gradients_and_changing_sizes():
    compiled, w = torch.compile(twice, backend="webgpu", dynamic=True), torch.randn(4, 4, 3, 3)
    for side in (5, 8):
        ours, theirs = (to_device((torch.ones(2, 4, side, 6).cumsum(2), w), at) for at in ("webgpu", "cpu"))
        for function, (x, weight) in ((compiled, ours), (twice, theirs)):
            function(x.requires_grad_(), weight.requires_grad_()).square().mean().backward()
        for own, other in zip(ours, theirs, strict=True):
            torch.testing.assert_close(own.grad.cpu(), other.grad, rtol=1e-4, atol=1e-3)


def test_only_the_first_and_the_last_layer_transpose():
    x, w = to_device((torch.randn(2, 8, 6, 5), torch.randn(8, 8, 3, 3).to(memory_format=torch.channels_last)))
    with wg.trace() as calls:
        torch.compile(lambda x, w: twice(twice(x, w), w), backend="webgpu")(x, w)
    assert [call.op for call in calls if call.op != "elementwise"] == ["convolution"] * 4
    assert len(calls) <= 6
