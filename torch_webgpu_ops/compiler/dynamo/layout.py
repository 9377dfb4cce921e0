"""Keeps a network's images with their channels last, which is how convolutions read and write them.

Each convolution asks for that, and the ops after it keep it. So only the first one transposes, and what
others can see the strides of is put back as it was traced.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import Argument

from ...device.storage import is_on_device
from ...lowering.stand_ins import FLOATS
from ...lowering.table import aten
from .capture import RESHAPES

VISIBLE_RESULTS = "webgpu_visible_results"  # A key in a forward graph's `meta`.
_SET_STRIDES = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter)
_DETERMINANTS = (aten._linalg_det, aten._linalg_slogdet)  # They factor a contiguous matrix's transpose.
_SEE_STRIDES = (*_SET_STRIDES, *_DETERMINANTS, aten.view_as_complex, aten.sym_stride)
_TAKE_ANY_STRIDES = ("aten", "prims", "webgpu", "webgpu_private")


def sees_strides(node: Node) -> bool:
    op = node.target
    is_foreign = getattr(op, "namespace", "aten") not in _TAKE_ANY_STRIDES
    return is_foreign or op is aten.view.dtype or getattr(op, "overloadpacket", None) in _SEE_STRIDES


def keep_channels_last(graph: Graph, visible: int | None) -> None:
    """Rewrites the graph. Results after the first `visible` go to a backward graph that takes any strides."""
    changed: set[Node] = set()
    for node in list(graph.nodes):
        if node.target is aten.convolution.default and _has_kernel(node):
            changed.add(node := _with_channels_last(graph, node))
        elif not changed.isdisjoint(node.all_input_nodes):
            changed.add(node)
    restored: dict[Node, Node] = {}
    for node in filter(sees_strides, list(graph.nodes)):
        for source in node.all_input_nodes:
            node.replace_input_with(source, _as_traced(graph, source, restored))
    results: Any = graph.output_node().args[0]
    seen = [_as_traced(graph, node, restored) if node in changed else node for node in results[:visible]]
    graph.output_node().args = ([*seen, *results[len(seen) :]],)


def _has_kernel(node: Node) -> bool:
    return is_on_device(node.meta["val"]) and node.meta["val"].dtype in FLOATS


def _call(graph: Graph, like: Node, op: Callable[..., object], *args: Argument) -> Node:
    node = graph.call_function(op, args)
    node.meta["val"] = like.meta["val"]  # Later passes ask only where it lies.
    return node


def _in_order(graph: Graph, node: Node, order: Sequence[int]) -> Node:
    """Lays the tensor out with its axes in this order, which copies nothing if they lie so already."""
    dense = _call(graph, node, aten.contiguous.default, _call(graph, node, aten.permute.default, node, order))
    return _call(graph, node, aten.permute.default, dense, [order.index(axis) for axis in range(len(order))])


def _with_channels_last(graph: Graph, node: Node) -> Node:
    x, weight, bias, *lists, transposed, extra, groups = node.args
    assert isinstance(x, Node)
    rank = node.meta["val"].dim()
    with graph.inserting_before(node):
        x = _in_order(graph, x, [0, *range(2, rank), 1])
        if rank > 3:
            node.update_arg(0, x)
            return node
        # Torch lays out a result along one axis with its channels first, but not an image of one row.
        images = (_call(graph, node, aten.unsqueeze.default, operand, 2) for operand in (x, weight))
        options: Any = zip((1, 0, 1, 0), (*lists, extra), strict=True)
        stride, padding, dilation, extra = ([neutral, *sizes] for neutral, sizes in options)
        arguments = *images, bias, stride, padding, dilation, transposed, extra, groups
        row = _call(graph, node, aten.convolution.default, *arguments)
        row.meta["val"] = node.meta["val"].unsqueeze(2)
        line = _call(graph, node, aten.squeeze.dim, row, 2)
    node.replace_all_uses_with(line)
    graph.erase_node(node)
    return line


def _is_view(node: Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else node
    op = source.target if isinstance(source, Node) else None
    return getattr(op, "is_view", False) or op in RESHAPES


def _as_traced(graph: Graph, node: Node, restored: dict[Node, Node]) -> Node:
    """Restores a node's traced strides. Views are made again, so that results share memory as they did."""
    traced = node.meta.get("val")
    if node in restored or node.op != "call_function":
        return restored.get(node, node)
    if _is_view(node) and isinstance(node.args[0], Node):
        base = _as_traced(graph, node.args[0], restored)
        with graph.inserting_after(node):
            restored[node] = graph.node_copy(node, lambda source: base if source is node.args[0] else source)
    elif torch.is_tensor(traced) and is_on_device(traced) and traced.dim() > 1 and not node.is_impure():
        strides = [stride if isinstance(stride, int) else stride.node.hint or 0 for stride in traced.stride()]
        order = sorted(range(traced.dim()), key=lambda axis: -strides[axis])
        with graph.inserting_before(node.next):
            restored[node] = _in_order(graph, node, order)
    return restored.get(node, node)
