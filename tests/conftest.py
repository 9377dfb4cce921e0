import os

import pytest
import torch

import torch_webgpu_ops as wg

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
