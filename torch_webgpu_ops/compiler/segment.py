"""A run of graph nodes that replays as one program for each set of input layouts."""

import itertools
import operator
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from ..device.eager import view_in
from ..device.storage import buffer_of, is_on_device
from ..gpu.context import Gpu, current_gpu
from ..runtime.settings import Settings, current_settings
from .capture import Capture, is_number
from .program import Program

MAX_PROGRAMS = 32
_HOLDING_SCRATCH = 2  # How many of the latest keep their buffers.
# Recording a long graph costs more than several eager runs of it. So where every call has new sizes, as
# with a growing cache, sizes are recorded only when they come a second time.
_LONG_GRAPH, _MAX_MISSES = 1000, 2


def _describe(value: Any) -> Any:
    if is_on_device(value):
        return value.dtype, value.shape, value.stride(), value.storage_offset()
    if isinstance(value, torch.Tensor) and is_number(value):
        return value.dtype, repr(value.item())
    return repr(value) if is_number(value) else type(value)


class Segment:
    def __init__(
        self, nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node], is_static: bool
    ) -> None:
        """If `is_static`, torch's guards keep the layout of a tensor whose address stays the same."""
        self._nodes, self._inputs, self._outputs, self._is_static = nodes, inputs, outputs, is_static
        self._programs: OrderedDict[tuple[Any, ...], Program | None] = OrderedDict()
        self._misses = 0
        self._forget()

    def _forget(self) -> None:
        """Of the last call."""
        self._addresses: list[int | None] = [None] * len(self._inputs)
        self._layouts: list[Any] = [None] * len(self._inputs)
        self._handles: list[Any] = [None] * len(self._inputs)
        self._owners = [0] * len(self._inputs)  # The handles' ids, which compare faster.
        self._context: tuple[Any, ...] = ()
        self._program: Program | None = None

    def run(self, values: Sequence[Any]) -> list[Any] | None:
        """None if the nodes should run one by one this time. Raises Unrecordable."""
        gpu, settings = current_gpu(), current_settings()
        with gpu.lock:
            try:
                program = self._program_for(values, gpu, settings)
            except BaseException:
                self._forget()
                raise
            if program is None or self._writes_to_an_alias(program):
                return None
            results = program.run(gpu, values, self._handles)
        program.schedule.announce(settings)
        return results

    def _writes_to_an_alias(self, program: Program) -> bool:
        """Fusion took each input for a storage of its own."""
        owners = self._owners
        if not program.written_inputs or len(set(owners)) == len(owners):
            return False
        return any(owners.count(owners[index]) > 1 for index in program.written_inputs)

    def _program_for(self, values: Sequence[Any], gpu: Gpu, settings: Settings) -> Program | None:
        changed: Iterable[int] = range(len(values))
        if self._is_static:
            last, self._addresses = self._addresses, list(map(torch.Tensor.data_ptr, values))
            changed = itertools.compress(changed, map(operator.ne, self._addresses, last))
        context = (settings.catalog, settings.variant, gpu.profile)
        is_same = context == self._context
        for index in changed:
            value, layout = values[index], _describe(values[index])
            is_same = is_same and layout == self._layouts[index]
            self._layouts[index] = layout
            self._handles[index] = buffer_of(value).handle if is_on_device(value) else None
            self._owners[index] = id(self._handles[index])
        if is_same and self._program:
            self._misses = 0
        else:
            self._context, self._program = (
                context,
                self._look_up((*context, *self._layouts), values, gpu, settings),
            )
        return self._program

    def _look_up(
        self, key: tuple[Any, ...], values: Sequence[Any], gpu: Gpu, settings: Settings
    ) -> Program | None:
        is_new = key not in self._programs
        self._misses = self._misses + 1 if is_new else 0
        program = self._programs.pop(key, None)
        if program is None and (len(self._nodes) < _LONG_GRAPH or self._misses <= _MAX_MISSES):
            program = self._record(values, gpu, settings)
        self._programs[key] = program
        for older in list(filter(None, self._programs.values()))[:-_HOLDING_SCRATCH]:
            gpu.kernels.retained.pop(older, None)
        if len(self._programs) > MAX_PROGRAMS:
            self._programs.popitem(last=False)
        return program

    def _record(self, values: Sequence[Any], gpu: Gpu, settings: Settings) -> Program:
        views = (view_in(value, slot) if is_on_device(value) else value for slot, value in enumerate(values))
        capture = Capture(dict(zip(self._inputs, views, strict=True)), len(values), gpu.profile, settings)
        for node in self._nodes:
            capture.add(node)
        return Program(capture, len(values), [capture.values[node] for node in self._outputs], gpu, settings)
