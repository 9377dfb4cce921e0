"""Installed elsewhere, the package works. Its dependencies come from the running environment."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from support import OPS, ROOT, run_command

pytestmark = pytest.mark.packaging
CHECK = """
import importlib.metadata, runpy, sys, torch_webgpu_ops as wg
from torch_webgpu_ops.planner.templates.rendering import DATA_ROOT
assert DATA_ROOT.is_relative_to(sys.argv[1]), DATA_ROOT
points = next(importlib.metadata.distributions(path=[sys.argv[1]])).entry_points
assert all(callable(point.load()) for point in points) and len(points) == 2
runpy.run_path(sys.argv[2] + "/quickstart.py")
import torch
print(wg.optimize(torch.nn.Linear(32, 2), "q8_0")(torch.ones(32, device="webgpu")).device)
"""


def install_and_run(requirement, folder):
    site = folder / "site"
    run_command("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, requirement)
    examples = shutil.copytree(ROOT / "examples", folder / "examples")
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(site), str(examples), os.environ.get("PYTHONPATH", "")]),
        "TORCH_WEBGPU_FALLBACK": "error",
    }
    output = subprocess.check_output(
        [sys.executable, "-c", CHECK, site, examples], cwd=folder, env=env, text=True
    )
    assert all(f"  {op}: " in output for op in OPS)
    assert output.endswith("webgpu:0\n")
    program = "import torch; print(torch.ones(1).cuda().device)"
    command = [sys.executable, "-m", "torch_webgpu_ops", "run", sys.executable, "-c", program]
    assert subprocess.check_output(command, cwd=folder, env=env, text=True) == "webgpu:0\n"


def test_a_wheel_built_from_the_sdist_runs_every_op(tmp_path):
    run_command("-m", "build", "--no-isolation", "--outdir", tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    assert "torch_webgpu_ops/py.typed" in zipfile.ZipFile(wheel).namelist()
    install_and_run(wheel, tmp_path)


@pytest.mark.thorough
def test_an_install_from_a_git_url_runs_every_op(tmp_path):
    repository = tmp_path / "repository"
    shutil.copytree(ROOT, repository, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m test"):
        subprocess.run(["git", *command.split()], cwd=repository, check=True, capture_output=True)
    install_and_run(f"git+{repository.as_uri()}", tmp_path)
