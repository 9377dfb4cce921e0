"""Streams and events, as scripts written for CUDA use them. There is one queue, so order needs no keeping."""

import time
from typing import Any

import torch
from torch.types import Device

from ..errors import InvalidArgumentError
from ..gpu.context import synchronize
from ..torch_private import outside_device_type


class Event:
    """With `enable_timing`, `record` waits for queued work, and then reads the host's clock."""

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self._is_timed = enable_timing
        self.time: float | None = None

    def record(self, stream: object = None) -> None:
        if self._is_timed:
            synchronize()
            self.time = time.perf_counter()

    def wait(self, stream: object = None) -> None:
        pass

    def synchronize(self) -> None:
        synchronize()

    def query(self) -> bool:
        """Waits for queued work, since WebGPU cannot tell without waiting whether it is done."""
        synchronize()
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        """Returns the milliseconds from this event to the other."""
        if self.time is None or end_event.time is None:
            raise InvalidArgumentError(
                "elapsed_time: both events must have enable_timing=True, and be recorded"
            )
        return (end_event.time - self.time) * 1000


class Stream(torch.Stream):
    """Every stream is the one queue."""

    def __new__(cls, device: Device = None, priority: int = 0) -> "Stream":
        identity = {"stream_id": 0, "device_index": 0, "device_type": int(outside_device_type)}
        return super().__new__(cls, **identity)

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *fault: object) -> None:
        pass

    def wait_stream(self, stream: object) -> None:
        pass

    def wait_event(self, event: object) -> None:
        pass

    def record_event(self, event: Any = None) -> Any:
        (event := event or Event()).record()
        return event

    synchronize, query = Event.synchronize, Event.query
