"""What a worker of the model benchmark does."""

import gc
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from ..contenders import Contender
from ..results import Figures
from ..timing import clock
from .rows import ModelRow
from .work import Call, Work

_CALLS_UNDER_BUDGET = 3  # The first calls move weights in, and find how much room the activations need.


class ModelServer:
    def __init__(self, contender: Contender, catalog: Callable[[], list[list[ModelRow]]]) -> None:
        self.machine = contender.open(fallback="allow")
        self._contender, self._rows = contender, {row.name: row for group in catalog() for row in group}
        self._has_memory_stats = contender.device != "cpu"
        self._loaded: dict[str, tuple[Work, int]] = {}  # With the bytes that it holds on the device.
        self._calls: dict[tuple[str, str], Call] = {}
        self._outputs: dict[tuple[str, str], Any] = {}

    def _allocated(self) -> int:
        gc.collect()
        return self._contender.module.memory_allocated() if self._has_memory_stats else 0

    def _work(self, name: str) -> Work:
        if name not in self._loaded:
            torch.manual_seed(0)
            before = self._allocated()
            work = self._rows[name].load(self._contender.device)
            self._loaded[name] = work, self._allocated() - before
        return self._loaded[name][0]

    def load(self, name: str) -> None:
        self._work(name)

    def prepare(self, name: str, mode: str) -> Figures:
        """Warms the row up, and takes every figure but its time and its error."""
        contender, work, key = self._contender, self._work(name), (name, mode)
        if mode == "compiled":  # Past the limit, torch would quietly run it eagerly.
            torch._dynamo.config.fail_on_recompile_limit_hit = True
        of_others = self._allocated() - self._loaded[name][1]
        if self._has_memory_stats:
            contender.module.reset_peak_memory_stats()
        run, synchronize = work.start(mode), contender.module.synchronize

        def enqueue() -> None:
            self._outputs[key] = None  # Or the last result would count towards the peak.
            self._outputs[key] = run()

        synchronize()
        times: list[float] = []
        least = _CALLS_UNDER_BUDGET if contender.budget else 1
        while len(times) < least or not work.is_warm(times, mode):
            before, uploaded = contender.submits(), contender.uploaded_bytes()
            with contender.trace() as calls:
                seconds = clock(enqueue)
            submits = contender.submits() - before
            times.append(seconds + clock(synchronize))
        figures = Figures(
            self._rows[name].table,
            name,
            contender.name,
            mode,
            first_seconds=times[0],
            peak_bytes=contender.module.max_memory_allocated() - of_others
            if self._has_memory_stats
            else None,
            fallbacks=dict(Counter(traced.op for traced in calls if traced.variant is None)),
            submits=submits if contender.backend and work.count == 1 else None,
        )
        if contender.budget:
            figures = replace(
                figures,
                budget=contender.budget,
                reserved_bytes=contender.module.max_memory_reserved(),
                uploaded_bytes=(contender.uploaded_bytes() - uploaded) / work.count,
            )
        self._calls[key] = lambda: (enqueue(), synchronize())
        return figures

    def time(self, name: str, mode: str) -> tuple[float, torch.Tensor]:
        if (name, mode) not in self._calls:
            raise RuntimeError("it was prepared in a worker that another row then ended")
        work = self._work(name)
        with torch.compiler.set_stance("fail_on_recompile") if mode == "compiled" else nullcontext():
            seconds = work.time(self._calls[name, mode]) / work.count
        return seconds, work.read(self._outputs[name, mode])

    def error(self, name: str, mode: str, result: torch.Tensor) -> float:
        if (key := (name, "eager" if mode == "compiled" else mode)) not in self._calls:
            raise RuntimeError("the peer has no result to check it against")
        own = self._work(name).read(self._outputs[key])
        return self._work(name).error(result, own)
