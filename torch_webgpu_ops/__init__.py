"""PyTorch on any GPU, through WebGPU. Importing this registers `torch.ops.webgpu.*` and touches no GPU."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from . import models as _models
from .compat import register_device
from .errors import NoVariantError, WebGPUError
from .gpu import context as _context
from .gpu.adapter import AdapterInfo as _AdapterInfo
from .gpu.context import synchronize
from .models import load_gguf, load_gguf_tokenizer, optimize
from .ops.explanation import explain
from .ops.user_kernel import load_kernel
from .runtime.settings import options, trace

if _TYPE_CHECKING:
    from .models.weights.quantizer import PackedConfig as PackedConfig

# A star import leaves out PackedConfig, which needs transformers.
__all__ = [
    "NoVariantError",
    "WebGPUError",
    "adapter_info",
    "explain",
    "load_gguf",
    "load_gguf_tokenizer",
    "load_kernel",
    "optimize",
    "options",
    "register_device",
    "synchronize",
    "trace",
]


def adapter_info() -> _AdapterInfo:
    """The adapter in use: `.name`, `.backend`, `.api`, `.is_software`, `.features` and `.limits`."""
    return _context.current_gpu().info


def __getattr__(name: str) -> object:
    if name == "PackedConfig":  # Its base is transformers', which is slow to import.
        return _models.packed_config_class()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
