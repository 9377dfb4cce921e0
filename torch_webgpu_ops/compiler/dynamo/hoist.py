"""Moves work on the CPU to the front of a graph where it can, so that it does not cut the replay in two."""

from collections.abc import Sequence

import torch
from torch.fx import Node

from ...device.storage import is_on_device
from ...lowering.aten.pointwise.random import draw_key
from ...torch_private import tree_leaves


def _tensors(node: Node) -> list[torch.Tensor]:
    return list(filter(torch.is_tensor, tree_leaves(node.meta.get("val"))))


def _makes_device_tensor(node: Node) -> bool:
    return any(map(is_on_device, _tensors(node)))


def _is_upload(node: Node) -> bool:
    values = [source.meta.get("val") for source in node.all_input_nodes]
    return any(torch.is_tensor(value) and value.is_cpu and value.dim() for value in values)


def host_work_first(nodes: Sequence[Node]) -> list[Node]:
    """Reorders the nodes. Only random ops and the last nodes, which alone write, must keep their order."""
    later, early = set(nodes), []
    may_draw = True  # It ends when a random op stays behind, which a later key must not overtake.
    for node in nodes:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        is_free = later.isdisjoint(node.all_input_nodes) and not is_random and not node.is_impure()
        may_draw = may_draw and not is_random
        may_move = is_free and (_is_upload(node) or not _makes_device_tensor(node))
        if may_draw if node.target is draw_key else may_move:
            early.append(node)
            later.remove(node)
    return early + [node for node in nodes if node in later]
