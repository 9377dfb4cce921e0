"""PyTorch on any GPU, through WebGPU. Importing this registers `torch.ops.webgpu.*` and touches no GPU."""

from .compat import register_device
from .errors import NoVariantError, WebGPUError
from .gpu import context as _context
from .gpu.adapter import AdapterInfo as _AdapterInfo
from .gpu.context import synchronize
from .models import load_gguf, load_gguf_tokenizer, optimize
from .ops.explanation import explain
from .ops.user_kernel import load_kernel
from .runtime.settings import options, trace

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
