"""A bad index is found late, but before any weight or gradient changes."""

import pytest
import torch

import torch_webgpu_ops as wg
from torch_webgpu_ops.gpu.context import current_gpu


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop])
def test_after_a_bad_index_neither_weights_nor_gradients_change(kind, is_compiled):
    table = torch.nn.Embedding(4, 3).to("webgpu")
    optimizer, before = kind(table.parameters(), 0.1), table.weight.tolist()
    with pytest.raises(IndexError):  # noqa: PT012
        loss = (torch.compile(table) if is_compiled else table)(torch.tensor([1, 4], device="webgpu")).sum()
        loss.backward()
        optimizer.step()
        loss.item()
    assert table.weight.tolist() == before and table.weight.grad is None


def test_a_gradient_is_compiled_while_an_index_is_unchecked():
    x = torch.ones(3, device="webgpu", requires_grad=True)
    torch.compiler.reset()
    torch.compile(torch.square, backend="webgpu")(x[torch.tensor([0, 0], device="webgpu")]).sum().backward()
    assert x.grad.tolist() == [4, 0, 0]


@pytest.mark.parametrize(("layer", "count"), [(torch.nn.Linear(2, 2), 0), (torch.nn.Embedding(2, 2), 1)])
def test_a_step_waits_once_if_it_has_indices_and_else_never(layer, count, monkeypatch):
    x, waits, wait = torch.ones(2, device="webgpu"), [], current_gpu().native.wait
    layer.to("webgpu"), wg.synchronize()
    monkeypatch.setattr(current_gpu().native, "wait", lambda mapping: waits.append(wait(mapping)))
    layer(x.long() if count else x).sum().backward()
    torch.optim.SGD(layer.parameters()).step()
    assert len(waits) == count


def test_a_bad_index_in_a_users_gradient_stops_the_step_too():
    class Picking(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + 0)
        backward = staticmethod(lambda ctx, grad: grad[torch.tensor([0, 2], device="webgpu")])

    weight = torch.ones(2, device="webgpu", requires_grad=True)
    Picking.apply(weight).sum().backward()
    with pytest.raises(IndexError):
        torch.optim.SGD([weight], 1).step()
    assert weight.tolist() == [1, 1]


def test_indices_are_checked_under_torch_func():
    gradient, x = torch.func.grad(lambda x, ids: x[ids].sum()), torch.ones(3, device="webgpu")
    assert gradient(x, torch.tensor([2, 2], device="webgpu")).tolist() == [0, 0, 2]
    with pytest.raises(IndexError):
        gradient(x, torch.tensor([3], device="webgpu"))
