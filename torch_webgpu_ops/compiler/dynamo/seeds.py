"""Gives each random op of a graph a key from the host, as eager mode does, so that it joins the replay."""

from torch.fx import Graph, Node
from torch.fx.node import Argument, Target

from ...device.storage import is_on_device
from ...lowering.aten.pointwise.random import KEYED, draw_key
from ...lowering.table import aten, by_name
from ...torch_private import OpOverload, is_overload, tree_leaves

_RAND = (aten.rand.default, aten.rand_like.default, aten.uniform.default)
_RANDN = (aten.randn.default, aten.randn_like.default, aten.normal_functional.default)
_RANDINT = (aten.randint.default, aten.randint.low, aten.randint_like.default, aten.randint_like.low_dtype)
# The keyed op that fills the result, and the arguments that it takes on, with their defaults.
_DRAWS: dict[Target, tuple[OpOverload, dict[str, Argument]]] = {
    **dict.fromkeys(_RAND, (KEYED[aten.uniform_.default], {"from": 0.0, "to": 1.0})),
    **dict.fromkeys(_RANDN, (KEYED[aten.normal_.default], {"mean": 0.0, "std": 1.0})),
    **dict.fromkeys(_RANDINT, (KEYED[getattr(aten.random_, "from")], {"low": 0, "high": None})),
    aten.bernoulli.p: (KEYED[aten.bernoulli_.float], {"p": 0.5}),
    aten.bernoulli.Tensor: (KEYED[aten.bernoulli_.Tensor], {"p": None}),
    aten.bernoulli.default: (KEYED[aten.bernoulli_.Tensor], {"self": None}),
    aten.exponential.default: (KEYED[aten.exponential_.default], {"lambd": 1.0}),
    aten.cauchy.default: (KEYED[aten.cauchy_.default], {"median": 0.0, "sigma": 1.0}),
    aten.geometric.default: (KEYED[aten.geometric_.default], {"p": None}),
    aten.log_normal.default: (KEYED[aten.log_normal_.default], {"mean": 1.0, "std": 2.0}),
}
_ALLOCATING = (aten.multinomial.default, aten.native_dropout.default)  # Their keyed ops make the results.


def key_random_ops(graph: Graph) -> None:
    for node in list(graph.nodes):
        is_draw = node.target in _DRAWS or node.target in _ALLOCATING
        has_generator = node.kwargs.get("generator")
        if is_draw and not has_generator and is_on_device(tree_leaves(node.meta.get("val"))[0]):
            with graph.inserting_before(node):
                node.replace_all_uses_with(_keyed(graph, node))
            graph.erase_node(node)


def _keyed(graph: Graph, node: Node) -> Node:
    if node.target in _ALLOCATING:
        first, *rest = node.args
        chosen = graph.call_function(KEYED[node.target], (first, graph.call_function(draw_key), *rest))
        chosen.meta["val"] = node.meta["val"]
        return chosen
    (op, options), traced = _DRAWS[node.target], node.meta["val"]
    assert is_overload(node.target)
    named = by_name(node.target, node.args, node.kwargs)
    where = {"dtype": traced.dtype, "device": traced.device}
    if "size" in named:
        empty = graph.call_function(aten.empty.memory_format, (named["size"],), where)
    else:
        where["memory_format"] = named.get("memory_format")
        empty = graph.call_function(aten.empty_like.default, (named["self"],), where)
    key = graph.call_function(draw_key)
    filled = graph.call_function(op, (empty, key, *(named.get(*option) for option in options.items())))
    empty.meta["val"] = filled.meta["val"] = traced
    return filled
