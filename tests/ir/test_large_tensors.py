"""Tensors larger than one binding run in pieces."""

import pytest
import torch
import torch.nn.functional as F
from support import check_compiled, check_on_device, ops, oracles, to_device
from support.samples import ngram_arguments, packed_weight
from torch.utils._pytree import tree_map

import torch_webgpu_ops as wg


def long_sequence():
    tensors, attrs = ngram_arguments(torch.int64, 2, 900, 3, 2)
    tensors[0] %= 7
    segments = torch.rand(2, 900).lt(0.1).cumsum(1).int()
    return [*tensors, torch.randint(7, (2, 2)), None, segments], attrs | {
        "eos_token_id": 3,
        "reset_on_eos": True,
    }


@pytest.mark.usefixtures("small_bindings")
@pytest.mark.parametrize("device", ["cpu", "webgpu"])
@pytest.mark.parametrize(
    ("op", "make"),
    [
        ("add", lambda: ([torch.randn(3, 1, 5001), torch.randn(2, 1)], {})),
        ("bitshift", lambda: ([torch.arange(9000), torch.tensor(3), "LEFT"], {})),
        (
            "fused_matmul",
            lambda: ([torch.randn(2, 150, 40), torch.randn(40, 300)], {"bias": torch.randn(300)}),
        ),
        ("fused_matmul", lambda: ([torch.randn(40), torch.randn(333, 40)], {"trans_b": True})),
        ("fused_matmul", lambda: ([torch.randn(90, 3, 50), torch.randn(3, 50, 4)], {"trans_batch_a": True})),
        ("grid_sample", lambda: ([torch.randn(2, 5, 30, 40), torch.randn(2, 70, 60, 2)], {})),
        ("ngram_hash_mapping", long_sequence),
        (
            "quantized_matmul",
            lambda: ([torch.randn(2, 96), packed_weight("q5_0", 601, 96), "q5_0", torch.randn(601)], {}),
        ),
    ],
)
def test_the_ops_run_in_pieces(op, make, device):
    args, kwargs = make()
    given = to_device((args, kwargs)) if device == "webgpu" else (args, kwargs)
    with wg.trace() as calls:
        result = getattr(ops, op)(*given[0], **given[1])
    assert sum(call.op == op for call in calls) > 1
    assert wg.explain(op, *args, **kwargs).variant is not None
    getattr(oracles, f"check_{op}")(tree_map(torch.Tensor.cpu, result), *args, **kwargs)


@pytest.mark.usefixtures("small_bindings")
@pytest.mark.parametrize("check", [check_on_device, check_compiled])
def test_an_embedding_tied_to_a_linear_layer_runs_in_pieces(check):
    def model(ids, weight):
        hidden = F.layer_norm(F.embedding(ids, weight), (24,))
        weight.index_fill_(0, ids[0], 0.5)
        return F.linear(hidden, weight).softmax(-1).mT.contiguous()

    check(model, torch.tensor([[0, 999, 500], [170, 171, 3]]), torch.randn(1000, 24))


@pytest.mark.usefixtures("small_bindings")
def test_work_that_cannot_be_cut_falls_back_with_that_reason():
    x = torch.ones(5000)
    with wg.options(fallback="allow"), wg.trace() as calls:
        assert ops.fused_matmul(x, x) == x.to("webgpu").cumsum(0)[-1].cpu() == 5000
    assert ["maxStorageBufferBindingSize" in call.reason for call in calls] == [True, True]


def test_a_tensor_past_128_mib_is_right_to_its_end():
    a, b = torch.arange(132.0).view(-1, 1, 1).expand(132, 4000, 64).contiguous(), torch.ones(1)
    with wg.trace() as calls:
        assert torch.equal(ops.add(a, b), a + b)
    assert {call.variant for call in calls} == {"scalar_b_vec4"}


@pytest.mark.parametrize("count", [400_000, 1_000_000])
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_a_result_that_no_gpu_holds_is_refused_before_it_is_cut_up(count, is_compiled, monkeypatch):
    def differences(a):
        return a[:, None] - a

    a = torch.ones(count, device="webgpu")
    monkeypatch.setattr("torch_webgpu_ops.ir.splitting._halve_job", None)
    with pytest.raises(torch.OutOfMemoryError, match="past this GPU's limit"):
        (torch.compile(differences, backend="webgpu") if is_compiled else differences)(a)
