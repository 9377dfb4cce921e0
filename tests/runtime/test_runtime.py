"""Options, traces, explanations, the fallback, and what a call costs in submits and memory."""

import random
import warnings

import pytest
import torch
from support import NO_DRIVER, on_gpu, ops, oracles, random_tensor, run_python
from support.samples import shift_amounts

import torch_webgpu_ops as wg
from torch_webgpu_ops.gpu.context import current_gpu
from torch_webgpu_ops.gpu.staging import CHUNK, RING
from torch_webgpu_ops.ops import add, bitshift
from torch_webgpu_ops.runtime import fallback


def test_a_fallback_warns_once_with_its_reason(monkeypatch):
    monkeypatch.setattr(fallback, "_warned", set())
    a, b, bias = torch.randn(2, 3).double(), torch.randn(4, 3).double(), torch.randn(4).double()
    with wg.options(fallback="warn"), wg.trace() as calls, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [ops.fused_matmul(a, b, 2.0, trans_b=True, bias=bias) for _ in range(2)]
    torch.testing.assert_close(results[1], 2 * a @ b.T + bias)
    assert ["float64" in str(w.message) for w in caught if "falls back" in str(w.message)] == [True]
    assert [(call.op, call.variant, "float64" in call.reason) for call in calls] == [
        ("fused_matmul", None, True)
    ] * 2


def test_a_forbidden_fallback_raises():
    with pytest.raises(wg.NoVariantError, match=r"add: .*float64"):
        ops.add(torch.ones(1).double(), torch.ones(1).double())


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int8, torch.uint32, torch.int32, torch.int64, torch.uint64]
)
def test_the_integer_references_match_numpy(dtype):
    x, y = random_tensor((300,), dtype), shift_amounts((300,), dtype)
    oracles.check_add(add.reference(x, y), x, y)
    for direction in ("LEFT", "RIGHT"):
        oracles.check_bitshift(bitshift.reference(x, y, direction), x, y, direction)


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("same_shape_vec4", r"wholeVectors.*count % 4 == 0.*count = 3"),
        ("brodcast", "did you mean 'broadcast'"),
    ],
)
def test_a_forced_variant_that_does_not_apply_says_why(variant, message):
    with wg.options(variant=variant, fallback="allow"), pytest.raises(wg.NoVariantError, match=message):
        ops.add(torch.ones(3), torch.ones(3))


def test_options_nest_and_are_restored():
    x = torch.ones(4)
    with wg.trace() as outer:
        with wg.options(variant="broadcast"), wg.options(fallback="allow"):
            on_gpu(ops.add, x, x, variant="broadcast")
        on_gpu(ops.add, x, x, variant="same_shape_vec4")
    assert len(outer) == 2
    with pytest.raises(wg.WebGPUError, match="fallback is 'never'"), wg.options(fallback="never"):
        pass


def test_explain_runs_nothing_and_gives_each_variant_a_reason():
    submits = current_gpu().stream.submits
    with wg.trace() as calls:
        explanation = wg.explain(ops.add, torch.ones(4, 3), torch.ones(3))
    assert (explanation.variant, calls, current_gpu().stream.submits) == ("broadcast_vec4", [], submits)
    assert "same_shape_vec4       rejected   needs `bIsWhole`" in str(explanation)
    assert "broadcast             outranked" in str(explanation)


def test_a_small_op_is_one_submit():
    x, stream = torch.ones(16), current_gpu().stream
    ops.add(x, x)
    before = stream.submits
    ops.add(x, x)
    assert stream.submits == before + 1


def test_transfers_longer_than_the_staging_ring_arrive_whole():
    a = random_tensor((CHUNK * (RING + 1) + 5,), torch.uint8)
    assert torch.equal(on_gpu(ops.add, a, a[:1], variant="broadcast"), a + a[:1])


def test_results_do_not_share_memory_with_later_ones():
    rng = random.Random(0)
    inputs = [torch.randn(rng.choice([4, 100_000, 2_000_000])) for _ in range(8)]
    results = [on_gpu(ops.add, x, x, variant="same_shape_vec4") for x in inputs]
    torch.testing.assert_close(results, [2 * x for x in inputs])


@pytest.mark.thorough
def test_host_memory_stays_flat_over_20000_calls_with_changing_shapes():
    # The caches fill and clear once in each half, so the halves' peaks are compared. The shapes are
    # shuffled, because ever larger tensors would grow the C allocator's heap without any leak.
    growth = run_python("""
        import itertools, psutil, random
        shapes, process = list(itertools.product(range(1, 101), range(1, 201))), psutil.Process()
        random.Random(0).shuffle(shapes)

        def memory_after(shape):
            ops.add(torch.ones(shape), torch.ones(shape[1]))
            return process.memory_info().rss

        with wg.options(fallback="error"):
            settled = max(map(memory_after, shapes[:10_000]))
            print(max(map(memory_after, shapes[10_000:])) - settled)
    """)
    assert int(growth) < 16 << 20


def test_importing_touches_no_gpu():
    assert run_python("import sys; print({'wgpu', 'wgpudawn'} & set(sys.modules))").strip() == "set()"


def test_without_a_vulkan_driver_torch_computes_and_opengl_is_refused():
    output = run_python(
        """
        with wg.trace() as calls:
            print(ops.add(torch.ones(2), torch.ones(2)).tolist(), calls[0].reason)
        """,
        env=NO_DRIVER,
    )
    assert output.startswith("[2.0, 2.0] no WebGPU adapter was found")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("TORCH_WEBGPU_ADAPTER", "no such card", "matches none of: 0: "),
        ("TORCH_WEBGPU_BACKEND", "cuda", "expected 'wgpu' or 'dawn'"),
        ("TORCH_WEBGPU_FALLBACK", "error", "no kernel takes this call"),
    ],
)
def test_environment_variables_are_obeyed_or_refused(name, value, message):
    code = """
        try:
            ops.add(torch.ones(2).double(), torch.ones(2).double())
        except wg.WebGPUError as error:
            print(error)
    """
    assert message in run_python(code, env={name: value})
