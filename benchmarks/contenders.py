"""Who is timed: this package on each back end, another checkout of it, and torch's own devices.

A process holds one contender, so nothing here imports the package before `open` has chosen which.
"""

import importlib.util
import os
import pkgutil
import platform
import sys
import tomllib
import warnings
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from .command_line import Settings

UNDER_BUDGET = "-budget"


@dataclass(frozen=True)
class Machine:
    cpu: str
    torch: str
    gpu: str | None = None
    is_software: bool = False


@dataclass(frozen=True)
class Contender:
    name: str
    device: str
    backend: str | None = None  # Only ours have one.
    checkout: Path | None = None
    budget: str | None = None  # A value for TORCH_WEBGPU_MEMORY.

    def open(self, fallback: str) -> Machine:
        """Makes this process the contender's."""
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        host = f"{platform.machine()}, {torch.get_num_threads()} threads", str(torch.__version__)
        if not self.backend:
            return Machine(*host)  # Registering our device would slow CUDA's backward passes.
        os.environ.update(TORCH_WEBGPU_BACKEND=self.backend, TORCH_WEBGPU_FALLBACK=fallback)
        if self.budget:
            os.environ["TORCH_WEBGPU_MEMORY"] = self.budget
        warnings.filterwarnings("ignore", ".*(software adapter|streamed from the host)")
        if self.checkout:
            sys.path.insert(0, str(self.checkout))
        import torch_webgpu_ops as wg

        if self.checkout and not Path(wg.__file__).is_relative_to(self.checkout):
            raise ImportError(f"the package came from {wg.__file__}, not from {self.checkout}")
        wg.register_device()
        adapter = wg.adapter_info()
        return Machine(*host, adapter.name, adapter.is_software)

    @property
    def module(self) -> Any:
        return getattr(torch, self.device)

    def trace(self) -> AbstractContextManager[list[Any]]:
        return sys.modules["torch_webgpu_ops"].trace() if self.backend else nullcontext([])

    def under(self, budget: str) -> "Contender":
        return replace(self, name=f"{self.name}{UNDER_BUDGET}", budget=budget)

    def submits(self) -> int:
        return _gpu().stream.submits if self.backend else 0

    def uploaded_bytes(self) -> int:
        return _gpu().staging.uploaded_bytes if self.budget else 0


def _gpu() -> Any:
    from torch_webgpu_ops.gpu.context import current_gpu

    return current_gpu()


CPU, CUDA = Contender("cpu", "cpu"), Contender("cuda", "cuda")


def compile_backend() -> Any:
    """The name "webgpu" finds the installed version's entry point; a checkout names its own."""
    project = Path(sys.modules["torch_webgpu_ops"].__file__).parents[1] / "pyproject.toml"
    if not project.exists():
        return "webgpu"
    entry_points = tomllib.loads(project.read_text("utf-8"))["project"]["entry-points"]
    return pkgutil.resolve_name(entry_points["torch_dynamo_backends"]["webgpu"])


def checking_peer() -> Contender:
    return CUDA if torch.cuda.is_available() else CPU


def are_installed(packages: list[str], needed_by: str) -> bool:
    missing = [package for package in packages if not importlib.util.find_spec(package)]
    if missing:
        print(f"Left out {needed_by}: {', '.join(missing)} is not installed.", file=sys.stderr)
    return not missing


def our_contenders(settings: Settings) -> list[Contender]:
    packages = {"dawn": "wgpudawn", "wgpu": "wgpu"}
    backends = [name for name, package in packages.items() if are_installed([package], name)]
    before = [name for name in backends if settings.baseline and name in settings.baseline_backends]
    return [Contender(name, "webgpu", name) for name in backends] + [
        Contender(f"{name}-before", "webgpu", name, settings.baseline) for name in before
    ]
