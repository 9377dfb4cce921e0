"""Autocast on the device does what torch does for CUDA, which fake tensors show with no such GPU."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import ops
from torch._subclasses.fake_tensor import FakeTensorMode

import torch_webgpu_ops as wg
from torch_webgpu_ops.device import autocast


def ops_with_kernel(key):
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    return {
        name
        for name in names
        if torch._C._dispatch_has_kernel_for_dispatch_key(name, key) and "cudnn" not in name
    }


def test_the_ops_that_are_cast_are_cudas():
    assert ops_with_kernel(autocast.KEY) == ops_with_kernel("AutocastCUDA")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (autocast._IN_HALF, "LOWER_PRECISION_FP"),
        (autocast._IN_FLOAT32, "FP32"),
        (autocast._TO_FLOAT32, "FP32_SET_OPT_DTYPE"),
        (autocast._IN_WIDEST, "PROMOTE"),
    ],
    ids=["half", "float32", "to float32", "widest"],
)
def test_each_list_is_cudas(ours, theirs):
    header = (Path(torch.__file__).parent / "include" / "ATen" / "autocast_mode.h").read_text()
    listed = re.search(rf"#define AT_FORALL_{theirs}\(_\)((?:.*\\\n)+.*)", header)[1]
    cast = {name.split("::")[1].split(".")[0] for name in ops_with_kernel("AutocastCUDA")}
    assert set(ours.split()) & cast == set(re.findall(r"_\((\w+)", listed))


def calls(half, full):
    row, image, index = (
        half.select(0, 0),
        half.view(1, 1, 4, 4),
        torch.zeros(4, 4, dtype=torch.int64, device=half.device),
    )
    return [
        F.conv2d(image, full.view(1, 1, 4, 4), padding="same"),
        F.linear(full, full),
        torch.einsum("ij,jk", half, full),
        torch.linalg.multi_dot([full, half, full]),
        F.scaled_dot_product_attention(image, full.view_as(image), image),
        half.exp(),
        half**2,
        F.layer_norm(half, [4], full.select(0, 0)),
        F.mse_loss(half, full),
        F.interpolate(image, scale_factor=2),
        half.sum(),
        half.sum(0, dtype=torch.bfloat16),
        half.softmax(0),
        half.softmax(0, torch.float16),
        index.sum(),
        half.cumsum(0),
        half.norm(),
        torch.ops.aten.norm.Scalar(half),
        torch.ops.aten.norm.ScalarOpt_dim(half, 1, [0]),
        torch.addcmul(half, half, full),
        row.dot(full.select(0, 0)),
        half.scatter_add(0, index, full),
        half * half,
        full.double() @ full.double(),
    ]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_results_have_cudas_dtypes(dtype):
    with FakeTensorMode():
        half, full = (torch.empty(4, 4, dtype=own, device="cuda") for own in (dtype, torch.float32))
        before = torch.get_autocast_dtype("cuda")
        try:  # `torch.autocast` would switch itself off without a CUDA GPU.
            torch.set_autocast_enabled("cuda", True)
            torch.set_autocast_dtype("cuda", dtype)
            expected = [result.dtype for result in calls(half, full)]
        finally:
            torch.set_autocast_enabled("cuda", False)
            torch.set_autocast_dtype("cuda", before)
    full = torch.rand(4, 4, device="webgpu")
    with torch.autocast("webgpu", dtype), wg.options(fallback="allow"):
        assert [result.dtype for result in calls(full.to(dtype), full)] == expected
        assert ops.fused_matmul(full, full.cpu()).dtype == dtype


def test_binary_cross_entropy_is_refused_as_on_cuda():
    x = torch.rand(3, device="webgpu")
    with torch.autocast("webgpu"), pytest.raises(RuntimeError, match="unsafe to autocast"):
        F.binary_cross_entropy(x, x)
