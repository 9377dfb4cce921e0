"""The entry point that torch.compile finds."""

import functools
import operator
import warnings
from collections.abc import Callable, Sequence

import torch
from functorch.compile import default_partition  # type: ignore[import-untyped]
from torch.fx import GraphModule
from torch.utils.checkpoint import CheckpointPolicy

from ..device.storage import touches_device
from ..torch_private import aot_autograd, taking_a_list
from .dynamo.graph import CompiledGraph, Role
from .dynamo.layout import VISIBLE_RESULTS, sees_strides
from .dynamo.overlaps import overlap_test


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        'a graph has no tensor on "webgpu", so it runs unchanged; '
        'call wg.register_device() and move the model with .to("webgpu")',
        stacklevel=2,
    )


def _compile_aten(role: Role, module: GraphModule, example_inputs: object) -> Callable[..., list[object]]:
    graph = CompiledGraph(module, role)
    return taking_a_list(lambda args: graph.run(args))


def _partition(joint: GraphModule, *args: object, **kwargs: object) -> tuple[GraphModule, GraphModule]:
    """Splits the graph. A checkpoint saves its random draws, which torch redraws only on its own devices."""
    for node in joint.graph.nodes:
        if "recompute" in node.meta and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            for kept in (node, *(user for user in node.users if user.target is operator.getitem)):
                kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    forward, backward = default_partition(joint, *args, **kwargs)
    if not any(map(sees_strides, backward.graph.nodes)):
        forward.meta[VISIBLE_RESULTS] = kwargs["num_fwd_outputs"]
    return forward, backward


def compile_graph(module: GraphModule, inputs: Sequence[object], **options: object) -> Callable[..., object]:
    """Compiles a graph from Dynamo. `options` are for other back ends, but libraries pass them to all."""
    if not touches_device(module, inputs):
        _warn_once()
        return module.forward
    backend = aot_autograd(
        inference_compiler=functools.partial(_compile_aten, Role.INFERENCE),
        fw_compiler=functools.partial(_compile_aten, Role.FORWARD),
        bw_compiler=functools.partial(_compile_aten, Role.BACKWARD),
        partition_fn=_partition,
        keep_inference_input_mutations=True,
    )
    may_overlap = overlap_test(module)
    compiled = backend(module, inputs)
    if may_overlap is None:
        return compiled
    return lambda *args: (module.forward if may_overlap(*args) else compiled)(*args)
