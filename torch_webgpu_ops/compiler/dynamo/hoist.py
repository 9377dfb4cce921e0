"""Moves work on the CPU to the front of a graph where it can, so that it does not cut the replay in two."""

from collections.abc import Sequence

import torch
from torch.fx import Node

from ...device.storage import is_on_device
from ...lowering.aten.pointwise.random import draw_key
from ...planner.layout import DTYPES
from ...runtime.tensors import dtype_name
from ...torch_private import tree_leaves

_SMALL_TABLE = 1 << 17  # The most elements that a small table has.


def _tensors(node: Node) -> list[torch.Tensor]:
    return list(filter(torch.is_tensor, tree_leaves(node.meta.get("val"))))


def _makes_device_tensor(node: Node) -> bool:
    return any(map(is_on_device, _tensors(node)))


def _is_upload(node: Node) -> bool:
    values = [source.meta.get("val") for source in node.all_input_nodes]
    return any(torch.is_tensor(value) and value.is_cpu and value.dim() for value in values)


def _for_small_tables(nodes: Sequence[Node]) -> set[Node]:
    """The nodes that work in a dtype without kernels on small tensors alone, and all that they need."""
    small: set[Node] = set()
    for node in [*(nodes[0].graph.find_nodes(op="placeholder") if nodes else ()), *nodes]:
        counts = [tensor.numel() for tensor in _tensors(node)]
        sizes = [getattr(getattr(count, "node", None), "hint", count) for count in counts]
        needs = (source in small or source.op == "get_attr" for source in node.all_input_nodes)
        if all(size is not None and size <= _SMALL_TABLE for size in sizes) and all(needs):
            small.add(node)
    needed: set[Node] = set()
    for node in filter(small.__contains__, reversed(nodes)):
        dtypes = {tensor.dtype for source in (node, *node.all_input_nodes) for tensor in _tensors(source)}
        if not needed.isdisjoint(node.users) or any(dtype_name(dtype) not in DTYPES for dtype in dtypes):
            needed.add(node)
    return needed


def host_work_first(nodes: Sequence[Node]) -> list[Node]:
    """Reorders the nodes. Only random ops and the last nodes, which alone write, must keep their order."""
    later, early, for_tables = set(nodes), [], _for_small_tables(nodes)
    may_draw = True  # It ends when a random op stays behind, which a later key must not overtake.
    for node in nodes:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        is_free = later.isdisjoint(node.all_input_nodes) and not is_random and not node.is_impure()
        may_draw = may_draw and not is_random
        may_move = is_free and (node in for_tables or _is_upload(node) or not _makes_device_tensor(node))
        if may_draw if node.target is draw_key else may_move:
            early.append(node)
            later.remove(node)
    return early + [node for node in nodes if node in later]
