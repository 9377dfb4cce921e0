"""Grows one graph of steps, by joining what eager mode would record for each op."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from ..ir.graph import Graph
from ..ir.view import View, views_in
from ..lowering.recorder import record
from ..runtime.signature import CpuNumber
from ..symbolic.numbers import fingerprint
from ..torch_private import OpOverload


class Splicer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._recordings: dict[Hashable, tuple[Graph, object]] = {}  # A model's layers repeat each other.

    def add(self, op: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> Any:
        """Returns the results, with views for device tensors. Raises NoVariantError if no kernel fits."""
        slots = dict(enumerate(dict.fromkeys(view.slot for view in views_in((args, kwargs)))))
        graph, results = self._record(op, *renamed((args, kwargs), {slot: at for at, slot in slots.items()}))
        slots |= {slot: self.graph.add_storage(size) for slot, size in graph.sizes.items()}
        self.graph.steps += [step.renamed(slots) for step in graph.steps]
        return renamed(results, slots)

    def _record(self, op: OpOverload, args: list[object], kwargs: dict[str, object]) -> tuple[Graph, object]:
        key, target = (op, fingerprint((args, kwargs))), self.graph.target
        if key not in self._recordings:
            graph, results = record(op, args, kwargs, target)
            for step in graph.steps:
                target.plan(step)  # It raises if no variant takes it.
            self._recordings[key] = graph, results
        return self._recordings[key]


def renamed(value: object, slots: Mapping[int, int] | None = None) -> Any:
    """Returns a copy whose views have these slots, and whose containers are plain lists and dicts."""
    if isinstance(value, View):
        return value._replace(slot=slots[value.slot]) if slots else value
    if isinstance(value, Mapping):
        return {key: renamed(item, slots) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | CpuNumber):
        return [renamed(item, slots) for item in value]
    return value
