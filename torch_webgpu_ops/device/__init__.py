"""The "webgpu" device: its tensors, its kernels in torch's dispatcher, and its CPU fallback."""

from .. import torch_private


def register_device() -> None:
    """From here on "webgpu" is a torch device. Safe to call twice."""
    torch_private.require(torch_private.DEVICE)
    with torch_private.needed_by(torch_private.DEVICE):
        from .registration import register

    register()
