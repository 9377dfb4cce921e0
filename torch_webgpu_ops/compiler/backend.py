"""The entry point that torch.compile finds."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..device.storage import is_on_device
from ..torch_private import aot_autograd, make_boxed_func, tree_leaves
from .graph import CompiledGraph


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        'a graph has no tensor on "webgpu", so it runs unchanged; '
        'call wg.register_device() and move the model with .to("webgpu")',
        stacklevel=2,
    )


def _compile_aten(module: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
    return make_boxed_func(CompiledGraph(module))


def compile_graph(
    module: torch.fx.GraphModule, example_inputs: Sequence[Any], **options: Any
) -> Callable[..., Any]:
    """`mode` and `options` are for other back ends, and libraries pass them to all."""
    values = tree_leaves([example_inputs, [node.meta.get("example_value") for node in module.graph.nodes]])
    if not any(map(is_on_device, values)):
        _warn_once()
        return module.forward
    backend = aot_autograd(fw_compiler=_compile_aten, keep_inference_input_mutations=True)
    compiled: Callable[..., Any] = backend(module, example_inputs)
    return compiled
