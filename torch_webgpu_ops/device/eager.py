"""Queues one ATen op, as a program of its own.

Every op of a model passes through here, so the code avoids calls and comprehensions.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ..gpu.context import current_gpu
from ..gpu.native import Handle
from ..ir.graph import Graph
from ..ir.view import View
from ..lowering.recorder import record
from ..lowering.table import is_in_place
from ..runtime import executor, program_cache
from ..runtime.context import context_of, current_context
from ..runtime.program_cache import find, make
from ..runtime.settings import current_settings
from ..runtime.signature import Slot, describe
from ..torch_private import OpOverload, is_profiling
from .cpu_fallback import run_on_cpu
from .overlap import check_overlap
from .results import new_results, single_result

Kernel = Callable[..., Any]


def eager_kernel(op: OpOverload, fall_back: Kernel = run_on_cpu) -> Kernel:
    """`fall_back` takes the op, its arguments, its keywords, and why no kernel takes them."""
    writes_first = is_in_place(op)

    def lower(values: list[Any], names: list[str]) -> tuple[Graph, Sequence[object]]:
        count = len(values) - len(names)
        args, kwargs = values[:count], dict(zip(names, values[count:], strict=True))
        if writes_first:
            check_overlap(op, args[0], args[1:])
        graph, results = record(op, args, kwargs, current_context().target())
        return graph, [] if writes_first else [results] if isinstance(results, View) else results

    def kernel(*args: object, **kwargs: object) -> object:
        gpu, settings = current_gpu(), current_settings()
        # `lower` stands for the op, which would run Python to be hashed.
        tokens = [lower, context_of(gpu.profile, settings)]
        slots: dict[Handle, Slot] = {}
        describe(args, tokens, slots)
        if kwargs:
            tokens += kwargs
            describe(kwargs.values(), tokens, slots)
        handles = [*slots]
        signature = tuple(tokens)
        call = program_cache.CACHE[signature] or find(signature) or make(signature, lower, list(kwargs))
        if isinstance(call, str):
            return fall_back(op, args, kwargs, call)
        is_watched = settings.traces or is_profiling()
        with gpu.lock:
            if writes_first:
                result = args[0]
            elif len(call.results) == 1:
                result = single_result(gpu, call, handles)
            else:
                result = tuple(new_results(gpu, call, handles))
            kernels = executor.run(gpu, call, handles, settings.is_timed if is_watched else False)
        if is_watched:
            settings.announce(kernels)
        return result

    return kernel
