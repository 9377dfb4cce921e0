"""Queues one ATen op, as a program of its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import get_default_dtype

from ..gpu.context import current_gpu
from ..ir.graph import Graph
from ..ir.view import View
from ..lowering.recorder import record
from ..runtime.program_cache import find, make
from ..runtime.settings import current_settings
from ..runtime.signature import describe
from ..torch_private import OpOverload, schema_of
from .cpu_fallback import run_on_cpu
from .overlap import check_overlap
from .results import run_on_device


class Eager:
    """One object for each op, which stands for it in signatures: hashing the op itself would run Python."""

    def __init__(self, op: OpOverload) -> None:
        self._op, self._is_mutable = op, schema_of(op).is_mutable

    def run(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], fall_back: Callable[..., Any] = run_on_cpu
    ) -> Any:
        gpu, settings = current_gpu(), current_settings()
        tokens = [self, settings.catalog, settings.variant, gpu.profile, get_default_dtype(), *kwargs]
        buffers: list[Any] = []
        describe(args, tokens, buffers)
        if kwargs:
            describe(kwargs.values(), tokens, buffers)
        signature = tuple(tokens)
        call = find(signature) or make(signature, lambda values: self._lower(values, list(kwargs)))
        if isinstance(call, str):
            return fall_back(self._op, args, kwargs, call)
        results = run_on_device(gpu, call, [buffer.handle for buffer in buffers])
        settings.announce(call.program.kernels)
        if self._is_mutable:
            return args[0]
        return results[0] if len(results) == 1 else tuple(results)

    def _lower(self, values: list[Any], names: list[str]) -> tuple[Graph, Sequence[Any]]:
        count = len(values) - len(names)
        args, kwargs = values[:count], dict(zip(names, values[count:], strict=True))
        if self._is_mutable:
            check_overlap(self._op, args[0], args[1:])
        graph, results = record(self._op, args, kwargs, current_settings().target(current_gpu().profile))
        return graph, [] if self._is_mutable else [results] if isinstance(results, View) else results
