"""Mixtures of experts decode in the fast loop, over float and packed weights."""

import copy

import pytest
import torch
from support import to_device
from support.language import miniature, prompt
from support.oracles import round_trip

import torch_webgpu_ops as wg

pytestmark = pytest.mark.filterwarnings("error:.*slower path")
GREEDY = {"min_new_tokens": 5, "max_new_tokens": 5}
KINDS = {
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 8},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 32, "head_dim": 8},
}


@torch.no_grad()
def rounded(model, format):
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and not name.endswith("gate.weight"):  # The router stays in floats.
            weight.copy_(round_trip(weight, format))
    return model


@pytest.mark.parametrize(("kind", "format"), [("qwen3_moe", None), ("qwen3_moe", "q8_0"), ("mixtral", None)])
def test_experts_generate_the_cpus_tokens(kind, format):
    model, batch = miniature(kind, **KINDS[kind]), prompt()
    expected = (rounded(model, format) if format else model).generate(**batch, **GREEDY)
    with wg.trace() as calls:
        actual = wg.optimize(model, quantize=format).generate(**to_device(batch), **GREEDY)
    assert actual.tolist() == expected.tolist()
    products = {(call.op, call.variant) for call in calls if call.op.startswith("grouped")}
    assert ("grouped_quantized_matmul" if format else "grouped_matmul", "gemv") in products


@pytest.mark.parametrize("format", [None, "q8_0"])
@torch.no_grad()
def test_one_token_reads_its_picks_unsorted_a_binding_at_a_time(format, small_bindings):
    model = miniature("gpt_oss", num_local_experts=16, intermediate_size=32, head_dim=8).model.layers[0].mlp
    for weight in model.experts.parameters():
        weight.normal_(0, 0.2)
        if weight.dim() == 3:
            weight.mT.copy_(round_trip(weight.mT, "q8_0"))
    args = torch.randn(1, 32), torch.tensor([[15, 0, 9]]), torch.rand(1, 3)
    expected, experts = model.experts(*args), wg.optimize(model.experts, quantize=format)
    with wg.trace() as calls:
        torch.testing.assert_close(experts(*to_device(args)).cpu(), expected)
    products = [call.variant for call in calls if call.op.startswith("grouped")]
    assert set(products) == {"gemv"} and len(products) > 2
    assert "sort" not in [call.op for call in calls]


def test_packed_experts_are_saved_as_blocks_and_load_back():
    first, second = (wg.optimize(miniature("qwen3_moe", **KINDS["qwen3_moe"]), "q4_0") for _ in range(2))
    state, batch = first.state_dict(), to_device(prompt())
    assert state["model.layers.0.mlp.experts.down_proj"].dtype == torch.uint8
    second.load_state_dict(state)
    assert second(**batch).logits.cpu().equal(first(**batch).logits.cpu())


def test_experts_and_their_gradients_go_a_binding_at_a_time(small_bindings):
    def step(a, b, ends, weights):
        product = torch._grouped_mm(a.requires_grad_(), b.requires_grad_(), ends)
        return product, *torch.autograd.grad(product, (a, b), weights)

    ends = torch.tensor([4, 4, 9, 17, 20], dtype=torch.int32)
    tensors = torch.randn(20, 32), torch.randn(5, 32, 48), ends, torch.randn(20, 48)
    with wg.trace() as calls:
        actual = step(*to_device(tensors))
    assert [call.op for call in calls].count("grouped_matmul_gradient") > 1
    torch.testing.assert_close(actual, step(*tensors), check_device=False)


def test_a_models_experts_get_the_cpus_gradients():
    model, ids = miniature("mixtral", **KINDS["mixtral"]), prompt()["input_ids"]
    gradients = []
    for own in (copy.deepcopy(model).to("webgpu"), model):
        own(ids.to(own.device), labels=ids.to(own.device), output_router_logits=True).loss.backward()
        gradients.append({name: weight.grad.cpu() for name, weight in own.named_parameters()})
    torch.testing.assert_close(*gradients)
