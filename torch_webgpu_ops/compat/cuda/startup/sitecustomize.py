"""`torch-webgpu run` puts this folder on PYTHONPATH, so each Python that it starts runs this file first.

It imports only the standard library, and waits. The device takes CUDA's place just before the first import of
torch, or of a library that is patched, since no patch can be applied to a module that is half imported.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

_AWAITED = os.environ.get("TORCH_WEBGPU_RUN", "").split()


class _Loader:
    """Stands in for a module's loader, until that is asked to load."""

    def __init__(self, loader: object) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self).get("_loader"), name)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        if _Finder in sys.meta_path:
            sys.meta_path.remove(_Finder)
        if importlib.util.find_spec("torch_webgpu_ops") is None:
            raise ImportError(f"torch-webgpu run: install torch-webgpu-ops for {sys.executable} too")
        importlib.import_module("torch_webgpu_ops.compat").stand_in_for_cuda()
        module = importlib.import_module(spec.name)
        self._spec = module.__spec__
        return module

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._spec


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        for finder in sys.meta_path if name in _AWAITED else ():
            if finder is not _Finder and (spec := finder.find_spec(name, path, target)):
                spec.loader = spec.loader and _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


def _run_the_hidden_one() -> None:
    """The user or the distribution may have a module of this name too."""
    later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize", later)) and spec.loader:
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder)
    _run_the_hidden_one()
