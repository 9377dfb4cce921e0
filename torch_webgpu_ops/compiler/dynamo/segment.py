"""A run of graph nodes that replays as one program."""

import itertools
import operator
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from ...device.results import new_results
from ...device.storage import buffer_of, is_on_device
from ...gpu.context import current_gpu
from ...gpu.native import Handle
from ...ir.graph import Graph
from ...runtime import executor
from ...runtime.bound import BoundProgram, RepeatedProgram
from ...runtime.context import current_context
from ...runtime.program import Call
from ...runtime.program_cache import find, make
from ...runtime.settings import current_settings
from ...runtime.signature import Signature, describe, describe_tensor
from ...runtime.tensors import is_flagged
from .capture import Capture, Foreign

# Making a long graph's program costs more than several eager runs of it. So if call after call fits none of
# those that there are, another is made only for numbers that come a second time.
_LONG_GRAPH, _MAX_MISSES = 1000, 4


def _is_static(node: Node) -> bool:
    """Whether torch's guards keep its layout for as long as its address stays. An empty tensor has none."""
    traced: Any = node.meta.get("val")
    return is_on_device(traced) and not has_free_symbols(traced) and traced.numel() > 0


def _describe(value: Any, index: int) -> Signature:
    if is_on_device(value) and not is_flagged(value):
        return describe_tensor(value, index, value.storage_offset())
    is_cpu_number = isinstance(value, torch.Tensor) and value.is_cpu and value.dim() == 0
    tokens: list[object] = []
    describe([value if is_cpu_number or isinstance(value, int | float | None) else Foreign], tokens, {})
    return tuple(tokens)


class Segment:
    def __init__(
        self, nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node], keeps_scratch: bool
    ) -> None:
        """Keeping scratch buffers saves the host's time, but a forward's and a backward's would add up."""
        self._bound = RepeatedProgram() if keeps_scratch else BoundProgram()
        self._nodes, self._inputs, self._outputs = nodes, inputs, outputs
        self._is_static = list(map(_is_static, inputs))
        self._static = [index for index, is_static in enumerate(self._is_static) if is_static]
        self._dynamic = [index for index, is_static in enumerate(self._is_static) if not is_static]
        self._token = object()  # It stands for this segment in the cache, which must not keep it alive.
        self._misses, self._passed_over = 0, deque[Signature](maxlen=32)
        self._forget()

    def _forget(self) -> None:
        """Drops the layouts and the buffers that the last call had."""
        self._exchanges = current_gpu().pool.exchanges
        self._addresses: list[int | None] = [None] * len(self._static)
        self._layouts: list[Signature] = [()] * len(self._inputs)
        self._handles: list[Handle | None] = [None] * len(self._inputs)
        self._owners = [0] * len(self._inputs)  # The handles' ids, which compare faster.
        self._context: Signature = ()
        self._call: Call | None = None

    def run(self, values: Sequence[object]) -> list[object] | None:
        """Returns the outputs, or None if the nodes should run one by one this time. Raises Unrecordable."""
        gpu, settings = current_gpu(), current_settings()
        with gpu.lock:
            if gpu.pool.exchanges != self._exchanges:
                self._forget()
            try:
                call = self._call_for(values, (self._token, current_context()))
            except BaseException:
                self._forget()
                raise
            if call is None or self._writes_to_an_alias(call.program.written_inputs):
                return None
            results = new_results(gpu, call, table := self._handles.copy(), values)
            kernels = executor.run(gpu, call, table, settings.is_timed, self._bound)
        settings.announce(kernels)
        return results

    def _writes_to_an_alias(self, written: Sequence[int]) -> bool:
        """Whether a written input shares its buffer. Fusion took each input for a storage of its own."""
        owners = self._owners
        if not written or len(set(owners)) == len(owners):
            return False
        return any(owners.count(owners[index]) > 1 for index in written)

    def _call_for(self, values: Sequence[Any], context: Signature) -> Call | None:
        last = self._addresses
        self._addresses = list(map(torch.Tensor.data_ptr, itertools.compress(values, self._is_static)))
        is_same = context == self._context
        moved = itertools.compress(self._static, map(operator.ne, self._addresses, last))
        for index in (*moved, *self._dynamic):
            value, layout = values[index], _describe(values[index], index)
            is_same = is_same and layout == self._layouts[index]
            self._layouts[index] = layout
            self._handles[index] = buffer_of(value).handle if is_on_device(value) else None
            self._owners[index] = id(self._handles[index]) if is_on_device(value) else index
        if is_same and self._call:
            self._misses = 0
        else:
            self._call = self._look_up(tuple(itertools.chain(context, *self._layouts)))
            self._context = context
        return self._call

    def _look_up(self, signature: Signature) -> Call | None:
        call = find(signature)
        self._misses = 0 if call else self._misses + 1
        if call is None:
            is_too_dear = len(self._nodes) >= _LONG_GRAPH and self._misses > _MAX_MISSES
            if is_too_dear and signature not in self._passed_over:
                self._passed_over.append(signature)
                return None
            call = make(signature, self._lower)
        return None if isinstance(call, str) else call

    def _lower(self, values: list[object]) -> tuple[Graph, list[object]]:
        graph = Graph(current_context().target(), len(values))
        capture = Capture(graph, dict(zip(self._inputs, values, strict=True)))
        for node in self._nodes:
            capture.add(node)
        return graph, [capture.values[node] for node in self._outputs]
