"""Torch's own samples of its ops give on the device what they give on the CPU."""

import itertools
import random
import re

import pytest
import torch
from support import DEVICE_DTYPES, to_device
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_webgpu_ops as wg
from torch_webgpu_ops.lowering.random import KEYED
from torch_webgpu_ops.lowering.table import LOWERINGS

LOWERED = {op.overloadpacket.__name__.strip("_") for op in LOWERINGS if op not in KEYED.values()}
# Torch defines these by lowered ops of other names.
COMPOSED = set(
    """
    conv1d conv2d conv3d contiguous cross_entropy einsum getitem grid_sample group_norm layer_norm
    linear matmul nll_loss normalize batch_norm scaled_dot_product_attention to vector_norm
    argsort msort interpolate upsample_nearest upsample_bilinear
    """.split()
)
# The calls of lowered ops that docs/device.md lists as having no kernel.
KNOWN_GAPS = re.compile(
    "float64|complex|float8|exact remainder|computes power in|kernels take f|transposed or empty"
    "|only the data tells|aten.(scatter|round).*no kernel|bernoulli|dropout|renorm|rows? (is|are) empty"
    "|fractional bounds|linspace|own statistics|by frequency|_linalg_svd|adaptive_avg_pool|_aa"
)


def has_kernel(info):
    return info.name.split(".")[-1].strip("_") in LOWERED | COMPOSED and not info.name.startswith("sparse")


def pytest_generate_tests(metafunc):
    everything, cases = metafunc.config.getoption("--all-opinfo"), []
    for info in filter(has_kernel, op_db):
        dtypes = [dtype for dtype in DEVICE_DTYPES if dtype in info.supported_dtypes("cpu")]
        for dtype in (
            dtypes if everything else random.Random(info.full_name).sample(dtypes, min(len(dtypes), 1))
        ):
            cases.append(pytest.param(info, dtype, None if everything else 3, id=f"{info.full_name}-{dtype}"))
    metafunc.parametrize(("info", "dtype", "count"), cases)


def assert_matches(actual, expected, is_pointwise):
    if not torch.is_tensor(expected):
        assert actual == pytest.approx(expected, nan_ok=True)
        return
    assert actual.device.type == (
        "webgpu" if expected.is_cpu else expected.device.type
    )  # Some samples name CUDA.
    rtol = atol = 0
    if expected.is_floating_point() or expected.is_complex():
        # A sum's error goes with the size of its terms, for which the largest result stands in.
        scale = (
            1
            if is_pointwise or not expected.numel()
            else expected.abs().nan_to_num(0, 0).max().clamp(min=1).item()
        )
        rtol = max(2 * torch.finfo(expected.dtype).eps, 1e-5)
        atol = rtol * scale
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=rtol, atol=atol, equal_nan=True)


def check_sample(info, sample, op):
    arguments = (sample.input, *sample.args), sample.kwargs
    on_device = to_device(arguments)
    copies = tree_map_only(
        torch.Tensor, lambda t: t.clone() if op is not info.op and t is sample.input else t, arguments
    )
    try:
        expected = op(*copies[0], **copies[1])
    except (RuntimeError, TypeError):
        return []  # An in-place variant cannot take every sample.
    with wg.options(fallback="allow"), wg.trace() as calls, torch.device("webgpu"):
        actual = op(*on_device[0], **on_device[1])
    if "grid_sample" in info.name:  # The CPU computes coordinates in half precision, and loses pixels.
        wide = tree_map_only(torch.Tensor, torch.Tensor.float, arguments)
        expected = op(*wide[0], **wide[1]).to(expected.dtype)
    elif info.name == "native_batch_norm":  # What the other results hold differs by device.
        actual, expected = actual[0], expected[0]
    elif info.name in ("native_layer_norm", "native_group_norm"):  # As on CUDA, statistics may be float32.
        actual = actual[0], *(statistic.to(expected[1].dtype) for statistic in actual[1:])
    elif info.name in ("sort", "argsort") and not sample.kwargs.get("stable"):  # Ours always is.
        names = dict(zip(("dim", "descending"), sample.args, strict=False))
        expected = op(sample.input, **names | sample.kwargs | {"stable": True})
    elif info.name == "topk":  # Among equal values, any may be chosen.
        dim = sample.args[1] if len(sample.args) > 1 else sample.kwargs.get("dim", -1)
        actual, expected = (actual[0], on_device[0][0].gather(dim, actual[1])), (expected[0],) * 2
    is_pointwise = isinstance(info, UnaryUfuncInfo | BinaryUfuncInfo)
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert_matches(ours, theirs, is_pointwise)
    return [f"{call.op}: {call.reason}" for call in calls if call.variant is None]


def test_samples_match_the_cpu(info, dtype, count):
    samples = list(itertools.islice(info.sample_inputs("cpu", dtype), 400))
    if count:
        samples = random.Random(0).sample(samples, min(count, len(samples)))
    for index, sample in enumerate(samples):
        in_place = info.inplace_variant if index % 3 == 2 and not sample.broadcasts_input else None
        for each in [sample, sample.noncontiguous()][index % 2 if count else 0 :][: 1 if count else 2]:
            try:
                fallbacks = check_sample(info, each, in_place or info.op)
            except Exception as fault:
                fault.add_note(each.summary())
                raise
            assert [reason for reason in fallbacks if not KNOWN_GAPS.search(reason)] == []
