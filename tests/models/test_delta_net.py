"""Gated DeltaNet's layers, whose recurrence is one kernel wherever no gradient is needed."""

import pytest
import torch
from support import to_device
from support.language import DELTA_NET, FAST_PATH_ONLY, check, padded_batch, prompt, stock_and_optimized

import torch_webgpu_ops as wg

pytestmark = FAST_PATH_ONLY


@pytest.mark.each_torch
def test_a_padded_batch_takes_one_kernel_a_step():
    stock, ours = stock_and_optimized("qwen3_5_text", **DELTA_NET)
    with wg.trace() as calls:
        check(stock, ours, padded_batch(70), max_new_tokens=3, min_new_tokens=3)
    ops = [call.op for call in calls]
    assert ops.count("gated_delta_rule") == ops.count("attention") > 0
    assert ops.count("convolution") == 1 and "triangular_solve" not in ops


def test_gradients_still_pass():
    ids, gradients = prompt()["input_ids"], []
    for model in stock_and_optimized("qwen3_5_text", **DELTA_NET):
        layer = model.model.layers[0].linear_attn
        x = model.model.embed_tokens(ids if model.device.type == "cpu" else to_device(ids))
        gradients.append(torch.autograd.grad(layer(x).square().sum(), layer.A_log)[0].cpu())
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
