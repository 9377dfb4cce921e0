"""Finds the writes to overlapping memory that eager mode refuses, before torch rewrites them away."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ...device.overlap import check_overlap
from ...device.storage import is_on_device
from ...errors import InvalidArgumentError
from ...ir.view import View
from ...lowering.modes import active
from ...lowering.table import is_in_place
from ...runtime.tensors import dtype_name
from ...torch_private import OpOverload, TorchDispatchMode, tree_map_only

_OPERATORS = "iadd iand ifloordiv ilshift imod imul ior ipow irshift isub itruediv ixor setitem".split()
_ASSIGNING = {getattr(operator, name) for name in _OPERATORS}


def _hint(number: int | torch.SymInt) -> int:
    return number if isinstance(number, int) else int(number.node.hint or 0)


def _as_view(tensor: torch.Tensor) -> View:
    """Describes a fake tensor by the sizes that the graph was traced with."""
    shape, strides = (tuple(map(_hint, numbers)) for numbers in (tensor.shape, tensor.stride()))
    slot = id(tensor.untyped_storage())
    return View(slot, dtype_name(tensor.dtype), shape, strides, _hint(tensor.storage_offset()))


class _Checker(TorchDispatchMode):
    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[object] = (), kwargs: Any = None
    ) -> object:
        if not is_in_place(op):
            return op(*args, **kwargs or {})
        if is_on_device(args[0]) and torch.Tag.inplace_view not in op.tags:
            target, *operands = tree_map_only(torch.Tensor, _as_view, args)
            check_overlap(op, target, operands)
        return args[0]


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _writes(module: GraphModule) -> Iterator[tuple[Node, torch.Tensor, list[torch.Tensor]]]:
    """Yields each node that writes to a device tensor, with that tensor and those that it reads."""
    for node in module.graph.nodes:
        name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
        is_write = node.target in _ASSIGNING or (name.endswith("_") and not name.endswith("__"))
        if is_write and node.op.startswith("call_") and node.args and isinstance(node.args[0], Node):
            target, *operands = map(_example, node.all_input_nodes)
            if is_on_device(target):
                yield node, target, list(filter(is_on_device, operands))


def _is_refused(node: Node, target: Any) -> bool:
    args, kwargs = map_arg((node.args, node.kwargs), _example)
    function: Any = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
    try:
        with target.fake_mode, torch.no_grad(), active(_Checker()):
            function(*args, **kwargs)
    except InvalidArgumentError:
        return True
    return False


def overlap_test(module: GraphModule) -> Callable[..., bool] | None:
    """Returns a test of whether a call of the graph must run eagerly to be checked, or None if none must."""
    inputs = map(_example, module.graph.find_nodes(op="placeholder"))
    places = {value.untyped_storage(): at for at, value in enumerate(inputs) if is_on_device(value)}
    pairs: set[tuple[int, int]] = set()
    for node, target, operands in _writes(module):
        written, read = target.untyped_storage(), [operand.untyped_storage() for operand in operands]
        if (written in read or 0 in _as_view(target).strides) and _is_refused(node, target):
            return lambda *_: True
        others = (places[storage] for storage in read if storage in places and storage is not written)
        pairs.update(itertools.product([places[written]] if written in places else [], others))
    if not pairs:
        return None
    # A later call may pass inputs that overlap, and no guard of torch's would notice.
    return lambda *args: any(args[a].untyped_storage() is args[b].untyped_storage() for a, b in pairs)
