"""Results are laid out as the CPU lays them out."""

import pytest
import torch
import torch.nn.functional as F
from support.parity import compare_with_cpu


@pytest.mark.parametrize("is_compiled", [False, True])
def test_channels_stay_last_through_a_network(is_compiled):
    def network(x, weight):
        x = F.batch_norm(F.conv2d(x, weight, padding=1), weight[:, 0, 0, 0], weight[:, 0, 0, 1].abs()).relu()
        return F.interpolate(F.pad(x, [1] * 4), scale_factor=2)

    image = torch.randn(2, 3, 5, 5).contiguous(memory_format=torch.channels_last)
    calls = compare_with_cpu(network, image, torch.randn(4, 3, 3, 3), is_compiled=is_compiled)
    assert all(call.variant for call in calls)


@pytest.mark.parametrize(
    "function",
    [
        torch.copysign,
        torch.heaviside,
        torch.logaddexp2,
        lambda x, y: torch.div(x, y, rounding_mode="floor"),
        lambda x, y: torch.ops.aten.glu_backward(x[:, :2], x, 1),
        lambda x, y: torch.ops.aten.native_dropout_backward(x.int(), y > 0, 2.0),
        lambda x, y: F.binary_cross_entropy(x.sigmoid().expand_as(y), y.sigmoid(), reduction="none"),
    ],
)
def test_results_of_permuted_operands_have_the_cpus_strides(function):
    x, y = torch.randn(2, 4, 3, 5).contiguous(memory_format=torch.channels_last), torch.randn(2, 4, 3, 5)
    for operands in ((x, y), (y, x), (x[:, :, :1], y)):
        assert compare_with_cpu(function, *operands)
