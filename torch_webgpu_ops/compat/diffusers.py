"""Patches of diffusers."""

from ..device.displaced import has_cuda
from ..device.storage import is_ours
from .table import Theirs, around


@around(
    "diffusers.utils.torch_utils:TorchDeviceBackend._detect_device_type",
    reason="It would take this device from a program that uses CUDA.",
)
def diffusers_beside_cuda(theirs: Theirs[str], *_: object) -> str:
    return "cuda" if has_cuda() else theirs()


@around(
    "diffusers.models.modeling_utils:_caching_allocator_warmup",
    reason="It allocates the whole model as one tensor, which may be past the largest buffer.",
)
def diffusers_warm_up(
    theirs: Theirs[None], model: object, devices: dict[str, object], *args: object, **kwargs: object
) -> None:
    theirs(model, {key: device for key, device in devices.items() if not is_ours(device)}, *args, **kwargs)
