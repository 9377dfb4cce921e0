"""Gives each random op of a graph a key from the host, as eager mode does, so that it joins the replay."""

from typing import Any

from torch.fx import Graph, Node

from ...device.storage import is_on_device
from ...lowering.aten.pointwise.random import KEYED, draw_key
from ...lowering.table import aten, by_name
from ...torch_private import tree_leaves

_UNIFORM, _NORMAL, _WHOLE = (
    KEYED[op] for op in (aten.uniform_.default, aten.normal_.default, getattr(aten.random_, "from"))
)
_RANGE, _SPREAD, _LIMITS = {"from": 0.0, "to": 1.0}, {"mean": 0.0, "std": 1.0}, {"low": 0, "high": None}
# The keyed op that fills the result, and the arguments that it takes on, with their defaults.
_DRAWS: dict[Any, tuple[Any, dict[str, Any]]] = {
    **dict.fromkeys([aten.rand.default, aten.rand_like.default, aten.uniform.default], (_UNIFORM, _RANGE)),
    **dict.fromkeys(
        [aten.randn.default, aten.randn_like.default, aten.normal_functional.default], (_NORMAL, _SPREAD)
    ),
    **dict.fromkeys(
        [aten.randint.default, aten.randint.low, aten.randint_like.default, aten.randint_like.low_dtype],
        (_WHOLE, _LIMITS),
    ),
    aten.bernoulli.p: (KEYED[aten.bernoulli_.float], {"p": 0.5}),
    aten.bernoulli.Tensor: (KEYED[aten.bernoulli_.Tensor], {"p": None}),
    aten.bernoulli.default: (KEYED[aten.bernoulli_.Tensor], {"self": None}),
    aten.exponential.default: (KEYED[aten.exponential_.default], {"lambd": 1.0}),
    aten.cauchy.default: (KEYED[aten.cauchy_.default], {"median": 0.0, "sigma": 1.0}),
    aten.geometric.default: (KEYED[aten.geometric_.default], {"p": None}),
    aten.log_normal.default: (KEYED[aten.log_normal_.default], {"mean": 1.0, "std": 2.0}),
}
_WITH_OWN_RESULTS = (aten.multinomial.default, aten.native_dropout.default)


def key_random_ops(graph: Graph) -> None:
    for node in list(graph.nodes):
        is_draw = node.target in _DRAWS or node.target in _WITH_OWN_RESULTS
        if (
            is_draw
            and is_on_device(tree_leaves(node.meta.get("val"))[0])
            and not node.kwargs.get("generator")
        ):
            with graph.inserting_before(node):
                node.replace_all_uses_with(_keyed(graph, node))
            graph.erase_node(node)


def _keyed(graph: Graph, node: Node) -> Node:
    if node.target in _WITH_OWN_RESULTS:
        first, *rest = node.args
        chosen = graph.call_function(KEYED[node.target], (first, graph.call_function(draw_key), *rest))
        chosen.meta["val"] = node.meta["val"]
        return chosen
    (op, options), traced = _DRAWS[node.target], node.meta["val"]
    given = by_name(node.target, node.args, node.kwargs)
    where = {"dtype": traced.dtype, "device": traced.device}
    if "size" in given:
        empty = graph.call_function(aten.empty.memory_format, (given["size"],), where)
    else:
        where["memory_format"] = given.get("memory_format")
        empty = graph.call_function(aten.empty_like.default, (given["self"],), where)
    key = graph.call_function(draw_key)
    filled = graph.call_function(op, (empty, key, *(given.get(*option) for option in options.items())))
    empty.meta["val"] = filled.meta["val"] = traced
    return filled
