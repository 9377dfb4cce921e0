"""The patch of safetensors."""

from typing import Any

from torch import Tensor
from torch.types import Device

from ..device.storage import is_ours
from .table import Theirs, around


class _MovingReader:
    """Wraps safetensors' reader on the CPU, or a slice of it, and moves each tensor that it gives."""

    def __init__(self, reader: Any, device: Device) -> None:
        self._reader, self._device = reader, device

    def __getattr__(self, name: str) -> object:
        return getattr(self._reader, name)

    def __enter__(self) -> "_MovingReader":
        self._reader.__enter__()
        return self

    def __exit__(self, *fault: object) -> None:
        self._reader.__exit__(*fault)

    def __getitem__(self, index: object) -> Tensor:
        return self._reader[index].to(self._device)

    def get_slice(self, name: str) -> "_MovingReader":
        return _MovingReader(self._reader.get_slice(name), self._device)

    def get_tensor(self, name: str) -> Tensor:
        return self._reader.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: self.get_tensor(name) for name in self._reader.offset_keys()}


@around("safetensors:safe_open", reason="Its list of devices is in compiled code.", is_imported_by_name=True)
def safetensors_open(
    theirs: Theirs[object], filename: object, framework: str, device: Device = "cpu", **options: object
) -> object:
    reader = theirs(filename, framework, "cpu" if is_ours(device) else device, **options)
    return _MovingReader(reader, device) if is_ours(device) else reader
