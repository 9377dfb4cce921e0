"""An op on CPU tensors: a program that uploads, runs and downloads; or else torch computes it.

No upload is cached, since a cache would miss writes through `.data`, NumPy and fused optimizers.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ..errors import NoAdapterError
from ..gpu.context import current_gpu
from ..ir.graph import Graph
from ..runtime import executor
from ..runtime.context import current_context
from ..runtime.custom_ops import Op, Request, Results, as_returned
from ..runtime.fallback import permit_fallback, refuse_if_forced, require_reference
from ..runtime.program import Call
from ..runtime.program_cache import find, make
from ..runtime.settings import current_settings
from ..runtime.signature import Signature, describe, describe_tensor
from ..runtime.transfers import empty_result


def run(op: Op, /, *args: object, **kwargs: object) -> Results:
    request, settings = op.request(*args, **kwargs), current_settings()
    if op.check_values:
        op.check_values(request)
    try:
        gpu = current_gpu()
    except NoAdapterError as absence:
        call: Call | str = str(absence)
    else:
        results = [empty_result(shape, dtype) for shape, dtype in request.outputs()]
        tensors = [*request.tensors, *results]
        signature = (op.name, current_context(), *_describe(request, tensors))
        call = find(signature) or make(signature, _lower, op, request)
    if isinstance(call, str):
        refuse_if_forced(op.name, call, settings)
        require_reference(op, call)
        permit_fallback(op.name, call, settings)
        return op.in_torch(*args, **kwargs)
    with gpu.lock:
        kernels = executor.run(gpu, call, [None] * len(tensors), settings.is_timed, host=tensors)
    settings.announce(kernels)
    return as_returned(results)


def _describe(request: Request, tensors: Sequence[torch.Tensor | None]) -> Signature:
    tokens = list[object](request.attrs)
    for index, tensor in enumerate(tensors):
        tokens += (type(None), None) if tensor is None else describe_tensor(tensor, index, 0)
    describe(request.attrs.values(), tokens, {})
    return tuple(tokens)


def _lower(values: list[Any], op: Op, request: Request) -> tuple[Graph, list[object]]:
    first_output = len(request.tensors)
    count = first_output + len(request.output_shapes)
    graph = Graph(current_context().target(), count, on_host=range(count))
    op.require_variant(graph.target)
    attrs = dict(zip(request.attrs, values[count:], strict=True))
    request.add_to(graph, values[:first_output], values[first_output:count], attrs)
    return graph, []
