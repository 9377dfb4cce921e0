"""What each op should give, computed without any of the package's code."""

import gguf
import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from onnx import helper
from support import assert_rounded

FLOAT32_EPS = torch.finfo(torch.float32).eps


def onnx_runtime(op, inputs, outputs=1, domain="", **attrs):
    feeds = {f"in{index}": value.numpy() for index, value in enumerate(inputs) if value is not None}
    names = [f"in{index}" if value is not None else "" for index, value in enumerate(inputs)]
    results = [f"out{index}" for index in range(outputs)]
    kind = helper.np_dtype_to_tensor_dtype
    graph = helper.make_graph(
        [helper.make_node(op, names, results, domain=domain, **attrs)],
        op,
        [
            helper.make_tensor_value_info(name, kind(value.dtype), value.shape)
            for name, value in feeds.items()
        ],
        [helper.make_tensor_value_info(name, kind(feeds["in0"].dtype), None) for name in results],
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    pytest.importorskip("onnxruntime", "1.32")
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return [torch.from_numpy(value) for value in session.run(None, feeds)]


def check_add(result, a, b):
    if a.dtype == torch.bfloat16:
        expected = (a.double() + b.double()).to(a.dtype)
    else:
        with np.errstate(over="ignore"):
            expected = torch.from_numpy(np.array(a.numpy() + b.numpy()))
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


def check_bitshift(result, x, y, direction):
    """NumPy, too, moves every bit out when the amount is negative or past the width."""
    shift = np.left_shift if direction.upper() == "LEFT" else np.right_shift
    expected = np.array(shift(x.numpy(), y.numpy()))
    np.testing.assert_array_equal(result.numpy(), expected, strict=True)


def matmul(
    a, b, alpha=1.0, trans_a=False, trans_b=False, trans_batch_a=False, trans_batch_b=False, bias=None
):
    def arrange(operand, trans, trans_batch):
        axes = list(range(operand.dim()))
        if trans_batch:
            axes = [*axes[1:-1], 0, axes[-1]]
        if trans:
            axes[-2:] = reversed(axes[-2:])
        return operand.double().permute(axes)

    product = alpha * (arrange(a, trans_a, trans_batch_a) @ arrange(b, trans_b, trans_batch_b))
    return product if bias is None else product + bias.double()


def check_fused_matmul(result, a, b, alpha=1.0, bias=None, **transposes):
    magnitude = matmul(a.abs(), b.abs(), abs(alpha), bias=None if bias is None else bias.abs(), **transposes)
    assert_rounded(result, matmul(a, b, alpha, bias=bias, **transposes), a.dtype, 4 * FLOAT32_EPS * magnitude)


def expanded(weight, format):
    return torch.from_numpy(gguf.dequantize(weight.numpy(), gguf.GGMLQuantizationType[format.upper()]))


def blocks_of(weight, format):
    return gguf.quantize(
        weight.detach().float().contiguous().numpy(), gguf.GGMLQuantizationType[format.upper()]
    )


def round_trip(weight, format):
    return expanded(torch.from_numpy(blocks_of(weight, format)), format)


def check_quantized_matmul(result, a, weight, format, bias=None, transpose=True):
    floats = expanded(weight, format)
    if a.dtype == torch.float32:
        return check_fused_matmul(result, a, floats, bias=bias, trans_b=transpose)
    # Matrix units take the weights in float16.
    step = (floats.abs() * 2**-10).clamp(min=2**-24)
    noise = matmul(a.abs(), step, trans_b=transpose)
    return assert_rounded(result, matmul(a, floats, bias=bias, trans_b=transpose), a.dtype, noise)


def grid_sample(input, grid, mode="bilinear", padding_mode="zeros", align_corners=False):
    if mode != "bicubic" or input.dim() == 4:
        return F.grid_sample(input, grid, mode, padding_mode, align_corners)
    # The rule is separable: sample every slice in 2-D, then each point's column of slices in 1-D.
    batch, channels, depth = input.shape[:3]
    points = grid.reshape(batch, 1, -1, 3)
    slices = F.grid_sample(input.flatten(1, 2), points[..., :2], mode, padding_mode, align_corners)
    columns = slices.reshape(batch, channels, depth, -1).permute(0, 3, 1, 2).reshape(-1, channels, depth, 1)
    along = F.pad(points[..., 2].reshape(-1, 1, 1, 1), (1, 0))
    sampled = F.grid_sample(columns, along, mode, padding_mode, align_corners)
    return sampled.reshape(batch, -1, channels).mT.reshape(batch, channels, *grid.shape[1:-1])


def check_grid_sample(result, input, grid, **choices):
    exact = grid_sample(input.double(), grid.double(), **choices)
    # A float32 pixel position is off by its own rounding, and neighbouring pixels differ by up to `swing`.
    swing = 2 * input.abs().max().item()
    position = (grid.abs().max().item() + 1) * max(input.shape[2:]) / 2
    assert_rounded(result, exact, input.dtype, FLOAT32_EPS * swing * (position + 8))


def check_ngram_hash_mapping(
    result, ids, multipliers, sizes, past_ids=None, head_offsets=None, segment_ids=None, **attrs
):
    eos = attrs.pop("eos_token_id", None)
    eos = None if eos is None else torch.tensor(eos, dtype=ids.dtype)
    inputs = [ids, multipliers, sizes, past_ids, head_offsets, eos, segment_ids]
    attrs = {name: int(value) for name, value in attrs.items()}
    expected = onnx_runtime("NGramHashMapping", inputs, 2, "com.microsoft", **attrs)
    torch.testing.assert_close(list(result), expected, rtol=0, atol=0)
