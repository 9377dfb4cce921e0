"""`embedding_bag` and its gradients, with empty bags, padding and ties."""

import pytest
import torch
import torch.nn.functional as F
from support import to_device


@pytest.mark.each_torch
@pytest.mark.parametrize("has_end", [False, True])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_and_their_gradients_match_the_cpu(mode, has_end):
    def bags(table, indices, offsets, factors):
        factors = factors if mode == "sum" else None
        return F.embedding_bag(
            indices,
            table,
            offsets,
            mode=mode,
            per_sample_weights=factors,
            include_last_offset=has_end,
            padding_idx=2,
        )

    def with_gradients(call, table, indices, offsets, factors):
        result = call(table.requires_grad_(), indices, offsets, factors.requires_grad_())
        return result, *torch.autograd.grad(result.sin().sum(), (table, factors), materialize_grads=True)

    indices, offsets = torch.tensor([4, 1, 1, 2, 2, 0, 3, 4, 2]), torch.tensor([0, 0, 3, 5, 9, 9])
    args = torch.randn(5, 6).round(), indices, offsets, torch.randn(9)
    torch.compiler.reset()
    ours = torch.compile(bags, backend="webgpu") if has_end else bags
    torch.testing.assert_close(
        with_gradients(ours, *to_device(args)), with_gradients(bags, *args), check_device=False
    )


@pytest.mark.parametrize(
    ("indices", "offsets"), [([0, 1], [1]), ([0, 1], [0, 3]), ([0, 1], [0, 2, 1]), ([0, 5], [0])]
)
def test_bad_indices_and_offsets_raise(indices, offsets):
    arguments = to_device((torch.tensor(indices), torch.randn(5, 2), torch.tensor(offsets)))
    with pytest.raises((ValueError, IndexError), match=r"offsets must rise|index out of range"):
        F.embedding_bag(*arguments).cpu()
