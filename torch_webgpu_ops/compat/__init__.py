"""All that the package changes in torch and in other libraries, as one table of patches."""

import importlib
import threading
from collections.abc import Sequence

from .. import signals, torch_private
from .table import PATCHES, Patch

_FILES = """
    process torch_core torch_accelerator torch_autograd torch_profiler
    accelerate device_maps diffusers lightning safetensors torchvision
    transformers transformers_layers transformers_tracing
""".split()
_FILES_FOR_RUN = "cuda.names", "cuda.module"
_lock, _registered, _is_cuda = threading.RLock(), threading.Event(), threading.Event()


def _rows_of(files: Sequence[str]) -> list[Patch]:
    """Each file adds its own rows to the table as it is imported."""
    with torch_private.needed_by(torch_private.DEVICE):
        for file in files:
            importlib.import_module(f".{file}", __name__)
    return list(PATCHES.values())


def patches() -> list[Patch]:
    return _rows_of([*_FILES, *_FILES_FOR_RUN])


@signals.uninterrupted
def register_device() -> None:
    """Makes "webgpu" a torch device. It is safe to call twice."""
    with _lock, torch_private.needed_by(torch_private.DEVICE):
        if _registered.is_set():
            return
        torch_private.require(torch_private.DEVICE)
        from ..device.registration import register

        rows = [patch for patch in _rows_of(_FILES) if not patch.is_for_run]
        for patch in rows:
            patch.require()
        register()
        for patch in rows:
            patch.apply()
        _registered.set()


@signals.uninterrupted
def stand_in_for_cuda() -> None:
    """Registers the device, and makes "cuda" mean it for the rest of the process's life."""
    with _lock, torch_private.needed_by(torch_private.RUN):
        if _is_cuda.is_set():
            return
        torch_private.require(torch_private.RUN)
        register_device()
        from ..device.displaced import DISPLACED
        from ..device.storage import NAMES

        NAMES.add("cuda")
        DISPLACED[:] = [kind for kind in DISPLACED if kind != "cuda"]
        for patch in patches():
            if patch.is_for_run:
                patch.apply()
        _is_cuda.set()
