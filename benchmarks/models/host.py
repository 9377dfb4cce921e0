"""Work so small that its time is the host's: queued ops whose numbers stay, or never repeat."""

import statistics
from collections.abc import Callable

import torch
import torch.nn.functional as F

from ..tensors import random_tensor
from ..timing import clock
from .work import Call, Train, Work

_KEYS = 64  # The shortest cache.


class Burst(Work):
    """Small ops, queued. A burst's size and number are fixed, so every worker ends on the same value."""

    WARM, TIMED = 2, 5

    def __init__(self, op: Callable[[int], torch.Tensor], count: int) -> None:
        self._op, self.count = op, count

    def start(self, mode: str) -> Call:
        """The op gets a number: always the middle one of a range, or each of the others once."""
        total = (self.WARM + self.TIMED) * self.count
        numbers = [number for number in range(total + 1) if number != total // 2]
        remaining = iter(numbers if mode == "changing" else [total // 2] * total)

        def call() -> torch.Tensor:
            for _ in range(self.count):
                output = self._op(next(remaining))
            return output

        return call

    def is_warm(self, times: list[float], mode: str) -> bool:
        return len(times) == self.WARM

    def time(self, call: Call) -> float:
        return statistics.median(clock(call) for _ in range(self.TIMED))


class Upload(Work):
    """Its rate is the most at which weights can be streamed."""

    def __init__(self, device: str, nbytes: int) -> None:
        self._device, self._data = device, random_tensor((nbytes // 4,), torch.float32)

    def start(self, mode: str) -> Call:
        return lambda: self._data.to(self._device)

    def read(self, output: torch.Tensor) -> torch.Tensor:
        return output[::1021].cpu()


class RandomDraws(Work):
    def __init__(self, device: str) -> None:
        self._device = device

    def start(self, mode: str) -> Call:
        def call() -> list[torch.Tensor]:
            draws = [torch.rand(64, device=self._device) for _ in range(100)]
            draws[-1].cpu()
            return draws

        return call

    def read(self, output: list[torch.Tensor]) -> torch.Tensor:
        """Devices draw different numbers, so their statistics are compared."""
        values = torch.cat([draw.cpu() for draw in output])
        return torch.tensor([values.mean(), values.std(), len(values.unique()) / len(values)])


def _normal(device: str, *shapes: tuple[int, ...]) -> list[torch.Tensor]:
    return [torch.randn(shape).to(device) for shape in shapes]


def add(device: str, count: int) -> Work:
    x, y = _normal(device, (1024,), (1024,))
    return Burst(lambda _: x + y, count)


def scalar(device: str, count: int) -> Work:
    (x,) = _normal(device, (1024,))
    return Burst(lambda number: x * (1.5 + number / 1024), count)


def offset(device: str, count: int) -> Work:
    x, y = _normal(device, (16 * count + 64,), (64,))
    return Burst(lambda start: x[start : start + 64] + y, count)


def attention(device: str, count: int) -> Work:
    cache = (1, 2, 16 * count + _KEYS, 16)
    query, keys, values = _normal(device, (1, 2, 1, 16), cache, cache)
    return Burst(
        lambda n: F.scaled_dot_product_attention(query, keys[:, :, : _KEYS + n], values[:, :, : _KEYS + n]),
        count,
    )


def append(device: str, count: int) -> Work:
    # Not attention's shape, whose views a cache may hold by now.
    cache, new = _normal(device, (1, 3, 16 * count + _KEYS, 8), (1, 3, 1, 8))
    return Burst(lambda n: torch.cat([cache[:, :, : _KEYS + n], new], 2), count)


def scheduled_steps(device: str) -> Work:
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.GELU(), torch.nn.Linear(128, 16))
    batch = [torch.randn(32, 64), torch.randn(32, 16)]
    return Train(device, model, batch, lambda model, x, y: F.mse_loss(model(x), y), is_scheduled=True)
