"""Where other libraries know devices only from a list. Each patch leaves CUDA and the CPU as they were.

tests/test_libraries.py tells when one is no longer needed.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from ..errors import InvalidArgumentError
from . import module as webgpu
from .accelerator import has_cuda
from .imports import Patch
from .storage import NAME, is_ours


def _is_the_default() -> bool:
    return not has_cuda() and webgpu.is_available()


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """The function that it decorates takes the original first. A version without that name is left alone."""

    def replace(ours: Callable[..., Any]) -> None:
        if (theirs := getattr(owner, name, None)) is None:
            return
        inner = theirs.fget if isinstance(theirs, property) else theirs
        patched = functools.wraps(inner, updated=())(lambda *args, **kwargs: ours(inner, *args, **kwargs))  # type: ignore[arg-type,misc]
        setattr(owner, name, property(patched) if isinstance(theirs, property) else patched)

    return replace


def _without_warm_up(loading: Any, name: str) -> None:
    """It allocates the whole model as one tensor, which may be past the largest buffer."""

    @_around(loading, name)
    def warm_up(theirs: Any, model: Any, devices: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        theirs(model, {key: own for key, own in devices.items() if not is_ours(own)}, *args, **kwargs)


def _transformers_models(models: Any) -> None:
    _without_warm_up(models, "caching_allocator_warmup")

    @_around(models, "check_and_set_device_map")
    def choose_devices(theirs: Any, device_map: Any) -> Any:
        """Where it cannot learn a GPU's free memory, "auto" would take the CPU."""
        return theirs(NAME if device_map == "auto" and _is_the_default() else device_map)


def _transformers_kernels(kernels: Any) -> None:
    @_around(kernels, "_kernels_kernelize")
    def kernelize(theirs: Any, model: Any, *, device: Any, **options: Any) -> Any:
        """The `kernels` package checks a device's name against a list, but takes any `torch.device`."""
        is_here = is_ours(getattr(device, "type", device))
        return theirs(model, device=torch.device(NAME) if is_here else device, **options)


def _transformers_pipelines(pipelines: Any) -> None:
    @_around(pipelines.Pipeline, "__init__")
    def start(theirs: Any, pipeline: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        """By default, and as GPU 0, it would move the model to CUDA or to the CPU."""
        device, is_there = kwargs.get("device"), is_ours(getattr(model, "device", None))
        is_meant = device in (None, 0) if is_there else device == 0 and _is_the_default()
        if is_meant and getattr(model, "hf_device_map", None) is None:
            kwargs["device"] = torch.device(NAME, 0)
        theirs(pipeline, model, *args, **kwargs)


def _transformers_training(training: Any) -> None:
    @_around(training.TrainingArguments, "device")
    def device(theirs: Any, arguments: Any) -> torch.device:
        """It would take the CPU, though accelerate has chosen this device."""
        chosen, state = theirs(arguments), getattr(arguments, "distributed_state", None)
        return (
            state.device if state is not None and is_ours(state.device) and not arguments.use_cpu else chosen
        )  # type: ignore[no-any-return]

    _around(training, "is_torch_bf16_gpu_available")(lambda theirs: theirs() or _is_the_default())


def _accelerate(accelerate: Any) -> None:
    @_around(accelerate.PartialState, "default_device")
    def default_device(theirs: Any, partial: Any) -> Any:
        """Older versions do not ask torch for its accelerator."""
        return torch.device(NAME) if _is_the_default() else theirs(partial)

    for module in [own for name, own in sys.modules.items() if name.startswith("accelerate.")]:
        # Newer ones do, and would take this device from a program that uses CUDA.
        if "get_torch_accelerator_backend" in vars(module):
            _around(module, "get_torch_accelerator_backend")(
                lambda theirs, *args, **kwargs: (
                    ("cuda", torch.cuda) if has_cuda() else theirs(*args, **kwargs)
                )
            )


def _diffusers_devices(utilities: Any) -> None:
    """It too would take this device from a program that uses CUDA."""
    chooser = getattr(utilities, "TorchDeviceBackend", None)
    _around(chooser, "_detect_device_type")(lambda theirs, *_: "cuda" if has_cuda() else theirs())


class _MovingReader:
    """safetensors' reader, or a slice of it, on the CPU. What it gives is moved."""

    def __init__(self, reader: Any, device: Any) -> None:
        self._reader, self._device = reader, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def __enter__(self) -> "_MovingReader":
        self._reader.__enter__()
        return self

    def __exit__(self, *fault: object) -> None:
        self._reader.__exit__(*fault)

    def __getitem__(self, index: Any) -> Any:
        return self._reader[index].to(self._device)

    def get_slice(self, name: str) -> "_MovingReader":
        return _MovingReader(self._reader.get_slice(name), self._device)

    def get_tensor(self, name: str) -> Any:
        return self._reader.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._reader.offset_keys()}


def _safetensors(owner: Any) -> None:
    @_around(owner, "safe_open")
    def safe_open(theirs: Any, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
        """Its list of devices is in compiled code."""
        reader = theirs(filename, framework, "cpu" if is_ours(device) else device, **options)
        return _MovingReader(reader, device) if is_ours(device) else reader


def _lightning(connector: Any) -> None:
    """It has a registry of accelerators, but would pair a new one with the CPU, and with CUDA's autocast."""

    class WebGPUAccelerator(connector.Accelerator):  # type: ignore[misc]
        is_available, auto_device_count = staticmethod(webgpu.is_available), staticmethod(webgpu.device_count)
        name = staticmethod(lambda: NAME)
        get_parallel_devices = staticmethod(lambda count: [torch.device(NAME, 0)])
        setup_device = teardown = lambda *_: None

        @staticmethod
        def parse_devices(devices: Any) -> int:
            if devices not in (1, -1, "1", "-1", "auto", [0]):
                raise InvalidArgumentError(f"devices is {devices!r}; a process has one {NAME} device")
            return 1

    connector.AcceleratorRegistry.register(NAME, WebGPUAccelerator, override=True)
    chooser = vars(connector)["_AcceleratorConnector"]

    @_around(chooser, "_choose_strategy")
    def choose_strategy(theirs: Any, own: Any) -> Any:
        is_chosen = isinstance(own.accelerator, WebGPUAccelerator)
        return connector.SingleDeviceStrategy(torch.device(NAME, 0)) if is_chosen else theirs(own)

    @_around(chooser, "_check_and_init_precision")
    def choose_precision(theirs: Any, own: Any) -> Any:
        if isinstance(own.accelerator, WebGPUAccelerator):
            flags = vars(own)
            if flags["_precision_plugin_flag"] is None and flags["_precision_flag"].endswith("-mixed"):
                return connector.MixedPrecision(flags["_precision_flag"], NAME)
        return theirs(own)


PATCHES: dict[str, Patch] = {
    "accelerate": _accelerate,
    "diffusers.utils.torch_utils": _diffusers_devices,
    "diffusers.models.modeling_utils": lambda models: _without_warm_up(models, "_caching_allocator_warmup"),
    "lightning.pytorch.trainer.connectors.accelerator_connector": _lightning,
    "pytorch_lightning.trainer.connectors.accelerator_connector": _lightning,
    "safetensors": _safetensors,
    "safetensors.torch": _safetensors,
    "transformers.integrations.hub_kernels": _transformers_kernels,
    "transformers.modeling_utils": _transformers_models,
    "transformers.pipelines.base": _transformers_pipelines,
    "transformers.training_args": _transformers_training,
}
