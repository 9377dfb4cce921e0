"""The steps written down so far, and the storages that they use."""

from contextvars import ContextVar

import torch

from ..ir.step import Step
from ..ir.view import View
from ..planner.profile import DeviceProfile
from ..runtime.planning import dtype_name
from ..runtime.settings import Settings


class Tape:
    def __init__(self, profile: DeviceProfile, settings: Settings) -> None:
        self.profile, self.settings = profile, settings
        self.steps: list[Step] = []
        self.storages: list[torch.UntypedStorage] = []  # By slot.

    def slot_of(self, storage: torch.UntypedStorage) -> int:
        if storage not in self.storages:
            self.storages.append(storage)
        return self.storages.index(storage)


ACTIVE: ContextVar[Tape] = ContextVar("tape")


def view_of(tensor: torch.Tensor) -> View:
    slot = ACTIVE.get().slot_of(tensor.untyped_storage())
    return View(
        slot, dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
    )
