"""How much of the GPU's memory this process may take."""

import os
import re

import psutil

from ..errors import WebGPUError
from .backends import Backend, GPUAdapter

VARIABLE = "TORCH_WEBGPU_MEMORY"
_UNITS = {"mb": 10**6, "gb": 10**9, "mib": 2**20, "gib": 2**30}
_OWN_SHARE = 0.95  # The desktop and the driver need the rest.
_HOST_SHARE = 0.5  # Windows and Linux's drivers let an integrated GPU have about so much.


class UnknownMemoryError(WebGPUError, NotImplementedError):
    def __init__(self) -> None:
        super().__init__(
            f"this back end does not tell the GPU's memory; set {VARIABLE}, as in {VARIABLE}=8GB, "
            "or install the [dawn] extra"
        )


def memory_budget(backend: Backend, adapter: GPUAdapter) -> int | None:
    """Returns the bytes, or None if neither the user nor the back end tells them."""
    if wanted := os.environ.get(VARIABLE, "").strip():
        match = re.fullmatch(r"(\d{1,9}\.?\d*) *([mg]i?b)", wanted.lower())
        if not match or not float(match[1]):
            raise WebGPUError(f"{VARIABLE} is {wanted!r}; expected a size such as 8GB, 7.5GiB or 96MiB")
        return int(float(match[1]) * _UNITS[match[2]])
    if adapter.info["adapter_type"] in ("IntegratedGPU", "CPU"):  # Its heap is a small window, or the host's.
        return int(psutil.virtual_memory().total * _HOST_SHARE)
    return int(backend.largest_heap(adapter) * _OWN_SHARE) or None
