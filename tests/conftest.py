import dataclasses
import os

import pytest
import torch

import torch_webgpu_ops as wg
from torch_webgpu_ops.gpu.context import current_gpu

wg.register_device()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded_and_strict():
    """No test may pass on a fallback without asking for one."""
    torch.manual_seed(0)
    with wg.options(fallback="error"):
        yield


def pytest_addoption(parser):
    parser.addoption(
        "--all-opinfo", action="store_true", help="run all of torch's OpInfo samples, not a share"
    )
    parser.addoption("--fuzz", type=int, default=600, metavar="N", help="mutated manifests to load")


@pytest.fixture
def small_bindings(monkeypatch):
    """A device whose bindings hold 16 KiB, so that small tensors are too large."""
    profile = current_gpu().profile
    limits = {**profile.limits, "maxStorageBufferBindingSize": 16384}
    monkeypatch.setattr(current_gpu(), "profile", dataclasses.replace(profile, limits=limits))
