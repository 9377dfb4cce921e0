"""A compiled ATen graph: replayed segments, and between them the nodes that must run by themselves."""

import copy
import enum
import itertools
import operator
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ...lowering.table import aten
from .capture import RESHAPES, Unrecordable
from .hoist import host_work_first
from .layout import VISIBLE_RESULTS, keep_channels_last
from .seeds import key_random_ops
from .segment import Segment

Role = enum.Enum("Role", "INFERENCE FORWARD BACKWARD")
_PIECE_NODES = 64  # A backward graph runs in pieces of about this many nodes, to free activations between.
_HEAVY = (aten.mm.default, aten.bmm.default, aten.convolution_backward.default)


@dataclass(frozen=True)
class _Piece:
    places: range  # The positions of its nodes in the graph.
    inputs: list[Node]
    outputs: list[Node]
    spent: list[Node]  # Its inputs that no later piece needs.
    segment: Segment | None


class CompiledGraph:
    def __init__(self, module: GraphModule, role: Role) -> None:
        self._role = role
        graph = copy.deepcopy(module.graph)
        key_random_ops(graph)
        keep_channels_last(graph, module.meta.get(VISIBLE_RESULTS))
        self._arguments = graph.find_nodes(op="placeholder")
        attributes = graph.find_nodes(op="get_attr")
        self._constants = {node: operator.attrgetter(node.target)(module) for node in attributes}
        self._results: Any = graph.output_node().args[0]
        self._nodes = host_work_first([node for node in graph.nodes if node.op == "call_function"])
        self._places = {node: place for place, node in enumerate([*self._nodes, graph.output_node()])}
        starts = [0]
        for place, node in enumerate(self._nodes) if role is Role.BACKWARD else ():
            if node.target in _HEAVY and place - starts[-1] >= _PIECE_NODES:  # Little fuses into its inputs.
                starts.append(place)
        edges = itertools.pairwise([*starts, len(self._nodes)])
        self._pieces = [piece for ends in edges for piece in self._cut(range(*ends), is_replayed=True)]

    def _last_use(self, node: Node) -> int:
        return max((self._places[user] for user in node.users), default=-1)

    def _cut(self, places: range, is_replayed: bool) -> list[_Piece]:
        nodes = self._nodes[places.start : places.stop]
        sources = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
        inputs = [source for source in sources if self._places.get(source, -1) not in places]
        outputs = [node for node in nodes if self._last_use(node) >= places.stop]
        spent = [node for node in inputs if self._last_use(node) < places.stop]
        segment = Segment(nodes, inputs, outputs, self._role is Role.INFERENCE) if is_replayed else None
        return [_Piece(places, inputs, outputs, spent, segment)] if nodes else []

    def run(self, args: list[object]) -> list[object]:
        """Returns the graph's results. It empties `args`, so that nothing else keeps an activation alive."""
        values = dict(zip(self._arguments, args, strict=True))
        args.clear()
        values.update(self._constants)
        waiting, done = self._pieces[::-1], []
        while waiting:
            piece = waiting.pop()
            try:
                self._run(piece, values)
                done.append(piece)
            except Unrecordable as refusal:  # The cut stays for later calls.
                at = self._places[refusal.node]
                waiting += self._cut(range(at + 1, piece.places.stop), is_replayed=True)
                waiting += self._cut(range(at, at + 1), is_replayed=False)
                waiting += self._cut(range(piece.places.start, at), is_replayed=True)
        self._pieces = done
        return [values[result] if isinstance(result, Node) else result for result in self._results]

    def _run(self, piece: _Piece, values: dict[Node, Any]) -> None:
        results = piece.segment.run(list(map(values.__getitem__, piece.inputs))) if piece.segment else None
        if results is None:
            for place in piece.places:
                self._run_eagerly(place, values)
            return
        values.update(zip(piece.outputs, results, strict=True))
        for node in piece.spent:
            del values[node]

    def _run_eagerly(self, place: int, values: dict[Node, Any]) -> None:
        node = self._nodes[place]
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = RESHAPES.get(node.target, node.target)(*args, **kwargs)
        for source in node.all_input_nodes:
            if self._last_use(source) == place:
                del values[source]
