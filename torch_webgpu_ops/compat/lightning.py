"""Patches of Lightning, under both of its names."""

import importlib
from typing import Any

import torch

from ..device import module as webgpu
from ..device.storage import NAME
from ..errors import InvalidArgumentError
from .table import Theirs, around, replaces

_PACKAGES = "lightning.pytorch", "pytorch_lightning"


def _in_connectors(path: str) -> list[str]:
    return [f"{package}.trainer.connectors.accelerator_connector:{path}" for package in _PACKAGES]


def _is_ours(connector: Any) -> bool:
    return getattr(connector.accelerator, "device_type", None) == NAME


@replaces(*_in_connectors("Accelerator"), reason="Its registry of accelerators must hear of this one.")
def lightning_accelerator(base: type) -> type:
    class WebGPUAccelerator(base):  # type: ignore[misc]
        device_type = NAME
        is_available, auto_device_count = staticmethod(webgpu.is_available), staticmethod(webgpu.device_count)
        name = staticmethod(lambda: NAME)
        get_parallel_devices = staticmethod(lambda count: [torch.device(NAME, 0)])
        setup_device = teardown = lambda *_: None

        @staticmethod
        def parse_devices(devices: object) -> int:
            if devices not in (1, -1, "1", "-1", "auto", [0]):
                raise InvalidArgumentError(f"devices is {devices!r}; a process has one {NAME} device")
            return 1

    accelerators = importlib.import_module(base.__module__.rpartition(".")[0])
    accelerators.AcceleratorRegistry.register(NAME, WebGPUAccelerator, override=True)
    return base


@around(
    *_in_connectors("_AcceleratorConnector._choose_strategy"),
    reason="It would pair a new accelerator with the CPU.",
)
def lightning_strategy(theirs: Theirs[object], connector: object) -> object:
    if not _is_ours(connector):
        return theirs(connector)
    return importlib.import_module(type(connector).__module__).SingleDeviceStrategy(torch.device(NAME, 0))


@around(
    *_in_connectors("_AcceleratorConnector._check_and_init_precision"),
    reason="It would pair a new accelerator with CUDA's autocast.",
)
def lightning_precision(theirs: Theirs[object], connector: object) -> object:
    if _is_ours(connector):
        plugin, precision = (vars(connector)[name] for name in ("_precision_plugin_flag", "_precision_flag"))
        if plugin is None and precision.endswith("-mixed"):
            return importlib.import_module(type(connector).__module__).MixedPrecision(precision, NAME)
    return theirs(connector)


@around(
    *(
        f"{package}.accelerators.cuda:CUDAAccelerator.setup_device"
        for package in (*_PACKAGES, "lightning.fabric")
    ),
    reason="It insists that the device's type is CUDA's.",
)
def cuda_lightning(theirs: Theirs[None], accelerator: object, device: torch.device) -> None:
    return webgpu.set_device(device) if device.type == NAME else theirs(accelerator, device)
