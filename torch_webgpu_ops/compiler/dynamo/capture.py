"""Lowers a run of graph nodes to one graph of steps, by joining what eager mode would record for each."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ...device.storage import NAME
from ...errors import NoVariantError
from ...ir.graph import Graph
from ...ir.view import View, views_in
from ...lowering.aten.pointwise.random import draw_key
from ...lowering.sym_nodes import for_torch
from ...lowering.table import aten
from ...runtime.signature import CpuNumber
from ...symbolic.numbers import as_number
from ...torch_private import is_overload, schema_of, tree_leaves
from ..splice import Splicer, renamed

# Our strides may differ from those that were traced, and in a functional graph a copy is as good as a view.
RESHAPES = dict.fromkeys([aten.view.default, aten._unsafe_view.default], aten.reshape.default)
# Nor can a step's view be marked as conjugated or negated.
_RESOLVED = {aten._conj.default: aten._conj_physical.default, aten._neg_view.default: aten.neg.default}


class Foreign:
    """An input that is neither a device tensor nor a number."""


class Unrecordable(Exception):
    """A node must run by itself: it has no kernel, or it works on the CPU."""

    def __init__(self, node: Node) -> None:
        self.node = node


class Capture:
    def __init__(self, graph: Graph, inputs: Mapping[Node, object]) -> None:
        """`inputs` has a view for each device tensor."""
        self._splicer = Splicer(graph)
        self.values: dict[Node, Any] = dict(inputs)

    def add(self, node: Node) -> None:
        if node.target is draw_key or any(self.values[source] is Foreign for source in node.all_input_nodes):
            raise Unrecordable(node)
        args, kwargs = map_arg((node.args, node.kwargs), self.values.__getitem__)
        try:
            self.values[node] = self._evaluate(node, renamed(args), renamed(kwargs))
        except NoVariantError:
            raise Unrecordable(node) from None

    def _evaluate(self, node: Node, args: list[Any], kwargs: dict[str, object]) -> object:
        op: Any = node.target
        if op is operator.getitem:
            return args[0][args[1]]
        if op is aten._assert_tensor_metadata.default:
            return None
        if op is aten._local_scalar_dense.default and isinstance(args[0], CpuNumber):
            return args[0].value
        if not views_in((args, kwargs)) and getattr(kwargs.get("device"), "type", None) != NAME:
            takes_tensors = any(isinstance(value, CpuNumber) for value in args)
            if takes_tensors or any(map(torch.is_tensor, tree_leaves(node.meta.get("val")))):
                raise NoVariantError("it works on the CPU")
            numbers = [list(map(for_torch, v)) if isinstance(v, list) else for_torch(v) for v in args]
            return as_number(op(*numbers, **kwargs))  # This is arithmetic on sizes.
        if not is_overload(op) or (schema_of(op).is_mutable and not isinstance(args[0], View)):
            raise NoVariantError("it is no op on device tensors")
        return self._splicer.add(RESHAPES.get(op) or _RESOLVED.get(op, op), args, kwargs)
