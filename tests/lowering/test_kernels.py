"""Every variant of the device's manifests runs between guard words, and matches torch in float64."""

import functools
import itertools
import math

import gguf
import pytest
import torch
import torch.nn.functional as F
from support import (
    FLOATS,
    OPS,
    check_compiled,
    check_on_device,
    random_tensor,
    require_variant,
    to_device,
    variants_of,
)
from support.samples import packed_weight
from torch.utils._pytree import tree_map

import torch_webgpu_ops as wg
from torch_webgpu_ops.cli.probes import PROBES
from torch_webgpu_ops.lowering.aten.nn.delta_rule import gated_delta_rule
from torch_webgpu_ops.ops.expand_blocks import expand_blocks
from torch_webgpu_ops.ops.grouped_quantized_matmul import grouped_quantized_matmul
from torch_webgpu_ops.ops.picked_linear import picked_linear
from torch_webgpu_ops.planner.manifest.catalog import builtin_manifest, builtin_ops

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("between_guards")]


def attend(**options):
    return lambda *tensors: F.scaled_dot_product_attention(*tensors, **options)


PICKS = torch.tensor([3, 0, 0, 2, 3])
GROUP_ENDS = torch.tensor([3, 3, 40, 45], dtype=torch.int32)


def by_groups(a, b, ends):
    if not a.is_cpu:
        return torch._grouped_mm(a, b, ends)
    return torch.cat(
        [rows @ matrix for rows, matrix in zip(a.tensor_split(ends[:-1].long()), b, strict=True)]
    )


def by_stretches(a, b, ends):
    if not a.is_cpu:
        return torch._grouped_mm(a, b, ends)
    return torch.stack([a[:, start:end] @ b[start:end] for start, end in itertools.pairwise([0, *ends])])


def by_packed_groups(a, blocks, ends):
    if not a.is_cpu:
        return grouped_quantized_matmul(a, blocks, ends, "q8_0", True)
    weights = gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType.Q8_0)
    return by_groups(a, torch.from_numpy(weights).double().mT, ends)


def samples_of(op, dtype):
    def tensors(*shapes):
        return [random_tensor(shape, dtype) for shape in shapes]

    if op == "elementwise":
        yield lambda a, b: a[1:] * b, *tensors((3, 5, 8), (5, 1))
        yield lambda table, index: table[index, 4:], *tensors((9, 12)), torch.tensor([[8, 0], [-1, 3]])
        yield (
            lambda a, i, b: a.index_add_(1, i, b),
            *tensors((5, 3, 4)),
            torch.tensor([2, 0]),
            *tensors((5, 2, 4)),
        )
    elif op == "reduce":
        yield lambda x: x.sum(0), *tensors((700, 37))
        yield lambda x: x.softmax(-1), *tensors((3, 5004))
        yield lambda x: x.max(1)[:], *tensors((2, 301, 3))
        yield lambda x, w: F.layer_norm(x, (12,), w), *tensors((70, 12), (12,))
    elif op == "cumsum":
        yield lambda x: x.cumsum(1), *tensors((2, 700, 3))
        yield lambda x: x.cumsum(1), torch.randint(-(2**40), 2**40, (2, 8300, 2))
        yield lambda x: x.cumsum(0), tensors((8300,))[0].sign()
    elif op == "sort":
        yield lambda x: tuple(x.sort(dim=1, descending=True, stable=True)), *tensors((3, 300))
    elif op == "expand_blocks":
        weight = packed_weight("q6_k", 3, 256)
        yield lambda w, x: expand_blocks(w, "q6_k", x.dtype), weight, *tensors((1,))
    elif op == "gated_delta_rule":
        for tokens, depth, normalizes in ((19, 20, True), (1, 128, True), (4, 300, False)):
            keys, gates = [(2, tokens, 2, depth)] * 2, [(2, tokens, 4)] * 2
            q, k, v, decay, rate, past = tensors(*keys, (2, tokens, 4, 24), *gates, (2, 4, depth, 24))
            function = functools.partial(gated_delta_rule, normalizes=normalizes)
            yield function, q, k / depth**0.5, v, -decay.abs(), rate.sigmoid(), past
    elif op == "grouped_matmul":
        a, b = tensors((45, 24), (4, 40, 24))
        yield by_groups, a, b.mT, GROUP_ENDS
        yield by_groups, a, b.mT.contiguous(), GROUP_ENDS
        yield functools.partial(picked_linear, format=None), a[:5], b, PICKS
    elif op == "grouped_matmul_gradient":
        a, b = tensors((48, 24), (48, 40))  # The last three rows are in no group.
        yield by_stretches, a.T, b, GROUP_ENDS
        yield by_stretches, a.T[1:].contiguous(), b.T[3:].contiguous().T, GROUP_ENDS
    elif op == "grouped_quantized_matmul":
        blocks = packed_weight("q8_0", 4 * 10, 64).unflatten(0, (4, 10))
        # Matrix units round the weights to float16, which holds them exactly if the scales are powers of two.
        scales = blocks.view(-1, 34)[:, :2]
        scales.copy_((2.0 ** torch.randint(-12, -7, (len(scales), 1))).half().view(torch.uint8))
        yield by_packed_groups, *tensors((45, 64)), blocks, GROUP_ENDS
        yield functools.partial(picked_linear, format="q8_0"), *tensors((5, 64)), blocks, PICKS
    else:
        yield attend(enable_gqa=True), *tensors((2, 6, 1, 64), (2, 2, 700, 64), (2, 2, 700, 64))
        mask = torch.rand(4, 1, 5, 300) < 0.7  # So many rows share each key four at a time.
        mask[0, 0, 1] = False
        yield attend(enable_gqa=True), *tensors((4, 4, 5, 16), (4, 2, 300, 16), (4, 2, 300, 40)), mask
        yield attend(is_causal=True, scale=0.3), *tensors((1, 2, 67, 6), (1, 2, 70, 6), (1, 1, 70, 3))
        yield (
            lambda q, k, m: attend()(q.transpose(1, 2), k.mT, k.mT, m),
            *tensors((2, 3, 2, 8), (2, 2, 8, 33), (3, 33)),
        )


def dtypes_of(op, variant):
    attends_on_units = op == "attention" and "matrix" in variant
    if op.startswith(("convolution", "attention_", "grid_sample_")) or attends_on_units:
        return []  # They have files of their own.
    if op == "gated_delta_rule":
        return [torch.float32]
    return [torch.float16] if "matrix" in variant else FLOATS


# These are steps of longer programs, and the calls of `selftest` reach them.
PROBED = """
    fft triangular_solve lu pivot_order cholesky householder jacobi recurrence recurrence_gradient ctc
    rejection quantile_slope suppression roi_align roi_align_gradient roi_pool
""".split()
DEVICE_VARIANTS = [
    pytest.param(
        op,
        variant,
        dtype,
        id=f"{op}-{variant.id}-{dtype}",
        marks=[pytest.mark.dawn] * ("matrix" in variant.id),
    )
    for op in builtin_ops()
    if op not in OPS + PROBED
    for variant in builtin_manifest(op).variants
    for dtype in dtypes_of(op, variant.id)
]


@pytest.mark.parametrize(("op", "variant", "dtype"), DEVICE_VARIANTS)
def test_each_variant_matches_float64(op, variant, dtype):
    require_variant(variant)
    variant = variant.id
    for function, *args in samples_of(op, dtype):
        exact = function(*(arg.double() if arg.is_floating_point() else arg for arg in args))
        with wg.options(variant=variant), wg.trace() as calls:
            actual = function(*to_device(args))
        assert (calls[0].op, calls[0].variant) == (op, variant)
        adds_in_float32 = calls[0].sources == ("aten.index_add_",) and dtype != torch.float32
        assert len(calls) == (3 if adds_in_float32 else 1)
        actual = tree_map(lambda t: t.cpu().double() if t.is_floating_point() else t.cpu(), actual)
        torch.testing.assert_close(actual, exact, rtol=torch.finfo(dtype).eps, atol=2e-5)


@pytest.mark.dawn
@pytest.mark.parametrize(("op", "variant"), variants_of(builtin_manifest, PROBED))
def test_each_step_of_a_longer_program_matches_float64(op, variant):
    probes = list(PROBES[op]())
    assert probes
    for probe in probes:
        with wg.trace() as calls:
            actual = probe.on_device()()
        assert (op, variant.id) in [(call.op, call.variant) for call in calls]
        assert probe.disagreement(actual, probe.in_float64()) is None


def test_a_long_row_is_split():
    x = torch.randint(100, (3_000_001,))
    check_on_device(lambda x: (x.sum(), x.argmax()), x, kernels=["split_rows"] * 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.int8], ids=str)
def test_repeated_indices_add_up(dtype):
    index, values = torch.randint(5, (200,)), torch.randint(-1, 2, (200,)).to(dtype)
    check_on_device(torch.Tensor.scatter_add, torch.zeros(5, dtype=dtype), 0, index, values, rtol=0, atol=0)


EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -3.0, 1e-30, 1e30, -1e30, 3e38, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize(
    "name",
    """exp expm1 log log1p sqrt rsqrt sin cos tanh erf sigmoid reciprocal abs neg sign round floor
    relu""".split(),
)
def test_functions_keep_torchs_edges_and_relative_accuracy(name):
    spread = torch.randn(2000).mul(4).exp() * torch.randn(2000).sign()
    x = torch.cat([torch.tensor(EDGES), spread])
    # A GPU's exponential is as exact as its argument times log2(e) in float32.
    rtol = 1e-5 if name in ("exp", "expm1", "sigmoid") else 1e-6
    check_on_device(getattr(torch, name), x, kernels=["elementwise"], rtol=rtol, atol=2e-38)


@pytest.mark.parametrize("name", "div pow maximum minimum eq ne lt ge".split())
def test_pairs_of_edges_match_torch(name):
    x = torch.tensor(EDGES)
    check_on_device(getattr(torch, name), x[:, None], x, kernels=["elementwise"], rtol=1e-5, atol=2e-38)


def test_exact_quotients_and_roots_are_exact():
    n = torch.arange(1.0, 400)
    check_on_device(lambda n: ((n[:, None] * n) / n, (n * n).sqrt(), 2 ** n[:20]), n, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_cast_to_half_precision_rounds_inside_a_kernel(dtype):
    """The type's own values, each tie between two, and the float32 values beside the ties."""
    held = torch.arange(0x7F80, dtype=torch.int16).view(dtype).float()
    held = held[held.isfinite() & (held > 1e-30)]
    ties = torch.cat([held[:1] / 2, held[:-1] + held.diff() / 2, torch.tensor([65520.0])])
    x = torch.cat([held, ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), torch.tensor(EDGES)])
    assert check_compiled(lambda x: x.to(dtype).float(), torch.cat([x, -x]), rtol=0, atol=0) == [
        "elementwise"
    ]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_truncating_division_rounds_first_unless_the_divisor_is_one_value(dtype):
    def divide(a, b):
        divisors = b, 0.013, b[3], b[3:4], b[3].expand_as(a)
        return [torch.div(a, divisor, rounding_mode="trunc") for divisor in divisors]

    a, b = (torch.randn(4000) * 9).to(dtype), (torch.rand(4000) + 0.01).to(dtype)
    check_on_device(divide, a, b, kernels=["elementwise"] * 5, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8], ids=str)
def test_integer_arithmetic_is_exact(dtype):
    a, b = (
        random_tensor((40, 1), dtype),
        (random_tensor((40,), dtype) >> torch.arange(40).to(dtype) % (8 * dtype.itemsize)) | 1,
    )

    def arithmetic(a, b):
        return a - b, a * b, a // b, a % b, a.fmod(b), a < b, a.maximum(b), a.float(), a.sum(), b.cumsum(0)

    check_on_device(arithmetic, a, b, rtol=0, atol=0)


def test_nan_wins_every_reduction():
    x = torch.tensor([[1.0, math.nan, 3.0, math.nan], [-math.inf] * 4, [2.0, 5.0, 5.0, -math.inf]])
    check_on_device(lambda x: (x.amax(1), x.argmax(1), x.argmin(1), x.softmax(1), x.sum(1)), x)


@pytest.mark.parametrize("rows", [1, 70])
def test_a_product_takes_an_epilogue(rows):
    def layer(x, weight, residual):
        return F.gelu(x @ weight).mul(residual[:, :1]) + residual

    args = torch.randn(rows, 600).half() / 16, torch.randn(600, 66).half(), torch.randn(rows, 66).half()
    with wg.trace() as calls:
        actual = torch.compile(layer, backend="webgpu", dynamic=False)(*to_device(args))
    assert [call.op for call in calls] == ["fused_matmul"]
    torch.testing.assert_close(actual.cpu(), layer(*args), rtol=2e-3, atol=1e-2)


@pytest.mark.parametrize(
    ("draw", "low", "high", "quantile"),
    [
        (torch.rand, 0, 1, lambda p: p),
        (torch.randn, -7, 7, torch.special.ndtri),
        (lambda *size, **at: torch.randint(-50, 150, size, **at) / 200, -0.25, 0.75, lambda p: p - 0.25),
        (lambda *size, **at: torch.rand(size, dtype=torch.bfloat16, **at).float(), 0, 1, lambda p: p),
    ],
)
def test_random_numbers_follow_their_distribution_and_the_seed(draw, low, high, quantile):
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(draw(200_000, device="webgpu").cpu())
    x, shares = draws[0], torch.linspace(0.05, 0.95, 19)
    assert torch.equal(x, draws[1])
    assert low <= x.min() < x.max() < high
    torch.testing.assert_close(x.quantile(shares), quantile(shares), rtol=0, atol=0.015)
    assert (torch.stack([x, x.roll(1), draws[2]]).corrcoef() - torch.eye(3)).abs().max() < 0.01
