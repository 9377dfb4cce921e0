"""All that the package changes in torch and in other libraries, as one table of patches."""

import importlib
import threading

from .. import signals, torch_private
from .table import PATCHES, Patch

_FILES = """
    process torch_core torch_accelerator torch_autograd
    accelerate device_maps diffusers lightning safetensors torchvision
    transformers transformers_layers transformers_tracing
""".split()
_lock, _registered = threading.Lock(), threading.Event()


def patches() -> list[Patch]:
    """Returns the table's rows. Each file adds its own as it is imported."""
    with torch_private.needed_by(torch_private.DEVICE):
        for file in _FILES:
            importlib.import_module(f".{file}", __name__)
    return list(PATCHES.values())


@signals.uninterrupted
def register_device() -> None:
    """Makes "webgpu" a torch device. It is safe to call twice."""
    with _lock, torch_private.needed_by(torch_private.DEVICE):
        if _registered.is_set():
            return
        torch_private.require(torch_private.DEVICE)
        from ..device.registration import register

        for patch in patches():
            patch.require()
        register()
        for patch in patches():
            patch.apply()
        _registered.set()
