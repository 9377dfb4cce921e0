"""Helpers that the tests share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import torch_webgpu_ops as wg
from torch_webgpu_ops.gpu.context import current_gpu
from torch_webgpu_ops.planner.selection import missing_requirement

ROOT = Path(__file__).parents[2]
REFERENCE_MANIFESTS = ROOT.parent / "shared" / "manifests"
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
DEVICE_DTYPES = [*FLOATS, torch.int64, torch.int32, torch.int8, torch.uint8, torch.uint32, torch.bool]
FIRST_OPS = [
    "add",
    "bitshift",
    "fused_matmul",
    "grid_sample",
    "ngram_hash_mapping",
]  # With reference manifests.
OPS = [*FIRST_OPS, "quantized_matmul"]
STRICT = {"TORCH_WEBGPU_FALLBACK": "error"}
WITH_SUPPORT = {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])}
NO_DRIVER = {"VK_DRIVER_FILES": "/nonexistent", "VK_ICD_FILENAMES": "/nonexistent"}
ops = torch.ops.webgpu

needs_reference_manifests = pytest.mark.skipif(
    not REFERENCE_MANIFESTS.is_dir(), reason="the reference manifests are not beside this checkout"
)


def thorough(*values):
    """A case that runs only with --thorough."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def variants_of(manifest_of, names):
    return [pytest.param(op, v, id=f"{op}-{v.id}") for op in names for v in manifest_of(op).variants]


def require_variant(variant):
    if missing := missing_requirement(variant.requires, current_gpu().profile):
        pytest.skip(missing)


def on_gpu(op, *args, variant=None, **kwargs):
    """Call the op, and assert that a kernel ran: `variant` if given, else the one that `explain` names."""
    with wg.options(fallback="error"), wg.trace() as calls:
        result = op(*args, **kwargs)
    expected = variant or wg.explain(op, *args, **kwargs).variant
    assert expected is not None
    assert [call.variant for call in calls] == [expected]
    return result


def assert_rounded(actual, exact, dtype, noise=0.0):
    """`actual` is `exact` rounded once to `dtype`, give or take the `noise` of float32 arithmetic."""
    assert (actual.dtype, actual.shape) == (dtype, exact.shape)
    assert actual.is_contiguous()
    limits = torch.finfo(dtype)
    bound = exact.abs() * limits.eps / 2 + limits.smallest_normal * limits.eps + noise
    excess = (actual.double() - exact).abs() - bound
    assert bool((excess <= 0).all()), f"off by {excess.max()} more than allowed"


def random_tensor(shape, dtype):
    if dtype.is_floating_point:
        return torch.randn(shape).to(dtype)
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    return torch.randint(0, 256, (*shape, dtype.itemsize), dtype=torch.uint8).view(dtype).squeeze(-1)


def scramble(tensor, rng):
    """The same values with other strides and a storage offset."""
    order = rng.sample(range(tensor.dim()), tensor.dim())
    step, offset = rng.choice([1, 1, 2]), rng.choice([0, 1, 3])
    store = torch.zeros(tensor.numel() * step + offset, dtype=tensor.dtype, device=tensor.device)
    view = store[offset::step].view([tensor.shape[axis] for axis in order])
    return view.permute([order.index(axis) for axis in range(tensor.dim())]).copy_(tensor)


def to_device(values, device="webgpu"):
    """Copies of the arguments, with their strides, offsets, lazy flags and shared storages."""
    storages = {}

    def move(value):
        if isinstance(value, str | torch.device) and str(value) == "cpu":
            return device
        if not isinstance(value, torch.Tensor):
            return value
        if value._is_zerotensor():
            return torch._efficientzerotensor(value.shape, dtype=value.dtype, device=device)
        storage = value.untyped_storage()
        if storage not in storages:
            storages[storage] = (
                torch.empty(0, dtype=torch.uint8).set_(storage).to(device, copy=True).untyped_storage()
            )
        moved = torch.empty(0, dtype=value.dtype, device=device)
        moved.set_(storages[storage], value.storage_offset(), value.shape, value.stride())
        torch._C._set_conj(moved, value.is_conj())
        torch._C._set_neg(moved, value.is_neg())
        return moved

    return tree_map(move, values)


def check_on_device(function, *args, kernels=None, **tolerance):
    """It gives what it gives on the CPU, with no fallback. `kernels` are the ops or variants that run."""
    moved = to_device(args)
    with wg.options(fallback="error"), wg.trace() as calls:
        actual = function(*moved)
    assert all(leaf.device.type == "webgpu" for leaf in tree_leaves(actual))
    torch.testing.assert_close(
        tree_map(torch.Tensor.cpu, actual), function(*args), equal_nan=True, **tolerance
    )
    if kernels is not None:
        assert [call.variant if call.variant in kernels else call.op for call in calls] == kernels
    return calls


def check_compiled(function, *args, **tolerance):
    """The compiled function gives the CPU's results and leaves its arguments as the CPU does."""
    torch.compiler.reset()
    moved = to_device(args)
    with wg.trace() as calls:
        actual = torch.compile(function, backend="webgpu")(*moved)
    expected = function(*args)
    torch.testing.assert_close(
        (actual, moved), (expected, args), check_device=False, equal_nan=True, **tolerance
    )
    return [call.op for call in calls]


def broadcast_pair(rng, sizes=(1, 2, 3, 4, 5, 8, 16)):
    shape = [rng.choice(sizes) for _ in range(rng.randint(0, 4))]
    return [[size if rng.random() < 0.7 else 1 for size in shape[rng.choice([0, 0, 1, 2]) :]] for _ in "ab"]


def run_command(*args, env=None, timeout=300, status=0):
    """Run Python with these arguments in a fresh process, and return its output."""
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        env=os.environ | (env or {}),
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == status, done.stderr
    return done.stderr + done.stdout if status else done.stdout


def run_python(code, **options):
    """Run code in a fresh process that has imported the package."""
    prelude = "import torch, torch_webgpu_ops as wg\nops = torch.ops.webgpu\n"
    return run_command("-c", prelude + textwrap.dedent(code), **options)
