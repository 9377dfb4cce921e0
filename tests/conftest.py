import dataclasses
import gc
import itertools
import os
import tempfile

import pytest
import torch
from support import to_device

import torch_webgpu_ops as wg
from torch_webgpu_ops.cache import Cache
from torch_webgpu_ops.gpu.context import current_gpu
from torch_webgpu_ops.gpu.native import Copy
from torch_webgpu_ops.planner.plan import Window
from torch_webgpu_ops.runtime import program_cache
from torch_webgpu_ops.runtime.bound import BoundProgram

GUARD, POISON = 1 << 14, 0xFF  # NaN in every float type, so it survives even a product with zero.
# The tests must neither meet a user's tuning nor change it.
_cache = tempfile.TemporaryDirectory()
os.environ["TORCH_WEBGPU_CACHE"] = _cache.name
wg.register_device()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded_and_strict():
    """No test may pass on a fallback without asking for one."""
    torch.manual_seed(0)
    with wg.options(fallback="error"):
        yield


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--thorough"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("thorough")])
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run the slowest tests too")
    parser.addoption(
        "--all-opinfo", action="store_true", help="run all of torch's OpInfo samples, not a share"
    )
    parser.addoption("--twists", type=int, metavar="N", help="each twist of each op N times, not a share")
    parser.addoption("--repeats", type=int, default=10, metavar="N", help="calls of each family of ops")
    parser.addoption(
        "--references", type=int, default=2, metavar="N", help="OpInfo's reference inputs of each op"
    )
    parser.addoption("--fuzz", type=int, default=600, metavar="N", help="mutated manifests to load")


@pytest.fixture
def small_bindings(monkeypatch):
    """A device whose bindings hold 16 KiB, so that small tensors are too large."""
    profile = current_gpu().profile
    limits = {**profile.limits, "maxStorageBufferBindingSize": 16384}
    monkeypatch.setattr(current_gpu(), "profile", dataclasses.replace(profile, limits=limits))


@pytest.fixture
def budget(monkeypatch):
    """Leaves the GPU so many bytes. What other tests still hold is not counted meanwhile."""
    gpu, hidden, paddings = current_gpu(), [], []

    def hide(nbytes):
        gpu.pool.lent_bytes -= nbytes
        gpu.pool.reserved_bytes -= nbytes

    def leave(nbytes):
        gc.collect()
        torch.webgpu.empty_cache()
        hidden.append(torch.webgpu.memory_allocated())
        hide(hidden[-1])
        paddings.append(gpu.pool.padding)
        gpu.pool.padding = 0
        torch.webgpu.reset_peak_memory_stats()
        monkeypatch.setattr(gpu.pool, "budget", int(nbytes))
        monkeypatch.setattr(gpu, "info", dataclasses.replace(gpu.info, budget=int(nbytes)))
        return int(nbytes)

    yield leave
    hide(-sum(hidden))
    gpu.pool.padding += sum(paddings)


@pytest.fixture
def between_guards(monkeypatch):
    """Each pass runs on copies of its windows, with poison before and after them."""
    gpu = current_gpu()
    bind, guarded = gpu.kernels.bind, []

    def run_now(launch, handles):
        writable = [b.access == "Storage" for b in launch.shader.module.bindings if b.access != "Uniform"]
        images = [torch.full((2 * GUARD + w.size,), POISON, dtype=torch.uint8) for w in launch.windows]
        copies = [gpu.pool.acquire(len(image)) for image in images]
        for window, image, copy in zip(launch.windows, images, copies, strict=True):
            gpu.staging.upload(image, copy.handle)
            gpu.stream.submit(Copy(handles[window.tensor], window.start, copy.handle, GUARD, window.size))
        moved = tuple(Window(place, GUARD, window.size) for place, window in enumerate(launch.windows))
        dispatch = bind(launch._replace(windows=moved), [copy.handle for copy in copies])
        gpu.stream.enqueue([dispatch])
        for window, image, copy in itertools.compress(
            zip(launch.windows, images, copies, strict=True), writable
        ):
            gpu.stream.submit(Copy(copy.handle, GUARD, handles[window.tensor], window.start, window.size))
            gpu.staging.download([(copy.handle, 0, image)])
            assert bool((image[:GUARD] == POISON).all() and (image[-GUARD:] == POISON).all())
        guarded.append(launch)

    def stage_by_stage(_, gpu, call, table):
        for stage in call.stages:
            for launch in call.launches[stage.start : stage.end]:
                run_now(launch, table)
            if stage.transfers:
                yield stage.transfers, [], 0, 0

    gpu.kernels.forget_buffers()  # What an earlier test bound would run without guards.
    monkeypatch.setattr(BoundProgram, "bind", stage_by_stage)
    return guarded


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    yield  # A test that skips or fails raises here.
    assert item.funcargs.get("between_guards", True), "no pass ran between guards"


@pytest.fixture
def programs_made(monkeypatch):
    """The graph of each program that is made, starting from an empty cache."""
    graphs, make = [], program_cache.Program
    monkeypatch.setattr(program_cache, "CACHE", Cache(4096))
    monkeypatch.setattr(
        program_cache, "Program", lambda graph, *rest: graphs.append(graph) or make(graph, *rest)
    )
    return graphs


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    """Calls a function on device copies of its arguments, eager and then compiled."""
    torch.compiler.reset()
    wrap = torch.compile(backend="webgpu") if request.param == "compiled" else lambda function: function
    return lambda function, *args: wrap(function)(*to_device(args))
