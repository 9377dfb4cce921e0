"""What a worker of the op benchmark does."""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from ..contenders import Contender
from ..timing import median_seconds, queued_seconds
from .onnx_runtime import OrtCpu, OrtWebGpu
from .rows import OpRow, Tensors, is_right
from .trials import Ours, Torch, Trial, Unsupported


class OpServer:
    def __init__(self, contender: Contender, catalog: Callable[[], list[OpRow]]) -> None:
        self.machine = contender.open(fallback="error")
        self._contender, self._rows = contender, {row.name: row for row in catalog()}
        ort = {"ort-webgpu": OrtWebGpu, "ort-cpu": OrtCpu}.get(contender.name)
        self._side = ort() if ort else (Ours if contender.backend else Torch)(contender)
        self._name, self._tensors = "", []
        self._trials: dict[str, Trial] = {}

    def _inputs(self, name: str) -> Tensors:
        if name != self._name:
            self._name, self._tensors, self._trials = "", [], {}
            torch.manual_seed(zlib.crc32(name.encode()))
            self._name, self._tensors = name, self._rows[name].make()
        return self._tensors

    def save_exact(self, name: str, path: Path) -> tuple[int, str]:
        """Returns the bytes that the op must move, and their dtype."""
        tensors = self._inputs(name)
        device = self._contender.device if tensors[0].is_floating_point() else "cpu"
        exact = self._rows[name].exact(*(tensor.to(device) for tensor in tensors)).cpu()
        np.save(path, exact.numpy())
        return sum(t.nbytes for t in tensors) + exact.numel() * tensors[0].itemsize, str(tensors[0].dtype)

    def prepare(self, name: str, way: str) -> str | None:
        """Returns the variant that ran, which for a peer is "", or None if a peer has no kernel."""
        tensors = self._inputs(name)
        try:
            with self._contender.trace() as calls:
                self._trials[way] = getattr(self._side, way)(self._rows[name], tensors)
        except (Unsupported, NotImplementedError):
            if self._contender.backend:
                raise
            return None
        self._contender.module.synchronize()
        return calls[-1].variant if calls else ""

    def check(self, way: str, path: Path) -> bool:
        return is_right(self._trials[way].result.cpu(), torch.from_numpy(np.load(path, mmap_mode="c")))

    def time(self, way: str) -> float:
        return self._trials[way].time()

    def ceilings(self) -> dict[str, float]:
        """The bytes that a copy moves in a second, and on CUDA the FLOPs of a large product by dtype."""
        side, wait = 256 if self.machine.is_software else 8192, self._contender.module.synchronize
        values = torch.randn(side, side, device=self._contender.device)
        copy = functools.partial(torch.empty_like(values).copy_, values)
        rates = {"bytes_per_second": 2 * values.nbytes / queued_seconds(copy, wait)}
        for dtype in (torch.float32, torch.float16, torch.bfloat16) if values.is_cuda else ():
            product = functools.partial(torch.mm, values.to(dtype), values.to(dtype))
            rates[str(dtype)] = 2 * side**3 / queued_seconds(product, wait)
        return rates

    def scaling(self) -> dict[str, float]:
        """How many times the time and the GPU memory grow from an add of 64 MB to one of 640, CPU to CPU."""
        costs, smaller = [], 16_000 if self.machine.is_software else 16_000_000
        for count in (smaller, 10 * smaller):
            torch.webgpu.empty_cache()
            add = functools.partial(torch.ops.webgpu.add, *[torch.ones(count)] * 2)
            add()
            costs.append((median_seconds(add, 0.25), torch.webgpu.memory_reserved()))
        return {"time_growth": costs[1][0] / costs[0][0], "memory_growth": costs[1][1] / costs[0][1]}
