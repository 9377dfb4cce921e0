"""Traces a function once, and notes what it assigns, so that a replay can assign the same."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from ... import signals
from ...device.storage import is_on_device
from ...errors import NoVariantError
from ...ir.graph import Graph
from ...symbolic.numbers import as_number
from ...torch_private import tree_flatten
from .kinds import ABSENT, PLAIN
from .reads import Reads
from .snapshot import Snapshot
from .state import Cell, read, write
from .tracer import Tracer
from .watch import Watch

Undo = list[tuple[Any, Hashable, Any]]  # Containers, keys, and the values that were there.


class ModelChanged(Exception):
    """The function assigns to cells of the model that were taken for constants."""

    def __init__(self, cells: list[Cell]) -> None:
        self.cells = cells


@dataclass(frozen=True)
class _Branch:
    """An object that the state had already."""

    number: int


class _Assignment(NamedTuple):
    container: int  # Among the state's; for one of the model's, the complement of a cell in it.
    key: Hashable
    tree: Any  # Of nested tuples, lists and dicts. None for a single value.


@dataclass(frozen=True)
class Effects:
    """The first of a program's results. Then come the leaves that it assigns, and what is returned."""

    assignments: list[_Assignment]
    constants: torch.Tensor | None

    def apply(self, snapshot: Snapshot, results: Iterator[Any]) -> Undo:
        state, undo = snapshot.state, list[Any]()
        leaves = (snapshot.state.branches[x.number] if type(x) is _Branch else x for x in results)
        for container, key, tree in self.assignments:
            value = tree.unflatten([next(leaves) for _ in range(tree.num_leaves)]) if tree else next(leaves)
            owner = state.containers[container] if container >= 0 else state.owners[~container]
            undo.append((owner, key, read(owner, key)))
            write(owner, key, value)
        return undo


def _containers(snapshot: Snapshot) -> list[Any]:
    return snapshot.state.containers + snapshot.held.containers()


def _copies(snapshot: Snapshot) -> list[dict[Hashable, Any]]:
    """Of each container. What the function does not look at is left out: other threads may write it."""
    copies = [dict(enumerate(c) if isinstance(c, list) else c.items()) for c in _containers(snapshot)]
    for copy in copies[len(snapshot.state.containers) :]:
        for key in copy.keys() & snapshot.held.structure.skipped:
            del copy[key]
    return copies


def _changed_keys(before: dict[Hashable, Any], after: dict[Hashable, Any]) -> list[Hashable]:
    return [key for key in before | after if before.get(key, ABSENT) is not after.get(key, ABSENT)]


@signals.contextmanager
def _restored(snapshot: Snapshot) -> Iterator[None]:
    containers = _containers(snapshot)
    originals = _copies(snapshot)
    try:
        yield
    finally:
        for container, original, now in zip(containers, originals, _copies(snapshot), strict=True):
            if isinstance(container, list):
                container[:] = original.values()
            for key in _changed_keys(original, now) if isinstance(container, dict) else ():
                write(container, key, original.get(key, ABSENT))


def trace_effects(
    call: partial[Sequence[Any]],
    snapshot: Snapshot,
    arguments: Sequence[Any],
    graph: Graph,
    reads: Reads,
) -> list[Any]:
    """The program's results. The model and the state are left as they were."""
    tracer = Tracer(graph, snapshot.tensors.slots, snapshot.tensors.on_cpu)
    watch = Watch(reads, snapshot.held.found[0], snapshot.held.structure, map(type, snapshot.state.branches))
    with watch.undoing(), _restored(snapshot):
        assignments, leaves = _run(call, snapshot, arguments, tracer, watch)
    tracer.require_no_leak()
    return [Effects(assignments, tracer.constants()), *leaves]


def _run(
    call: partial[Sequence[Any]],
    snapshot: Snapshot,
    arguments: Sequence[Any],
    tracer: Tracer,
    watch: Watch,
) -> tuple[list[_Assignment], list[Any]]:
    state, containers = snapshot.state, _containers(snapshot)
    for index, argument in zip(snapshot.arguments, arguments, strict=True):
        write(state.owners[index], state.keys[index], tracer.for_python(argument))
    given = _copies(snapshot)
    with tracer.running(), watch.following(call.func):
        returned = call()
    free = {(id(state.owners[cell]), key): cell for cell, key in enumerate(state.keys)}
    assignments, leaves, moved = [], [], []
    for index, (container, before, after) in enumerate(
        zip(containers, given, _copies(snapshot), strict=True)
    ):
        if isinstance(container, list) and len(before) != len(after):
            raise NoVariantError("it changes the length of a list that it keeps")
        for key in _changed_keys(before, after):
            if index >= len(state.containers) and (id(container), key) not in free:
                moved.append((container, key))
                continue
            place = index if index < len(state.containers) else ~free[id(container), key]
            own, tree = tree_flatten(after.get(key, ABSENT), lambda value: state.number_of(value) is not None)
            assignments.append(_Assignment(place, key, None if tree.is_leaf() else tree))
            leaves += own
    if moved:
        raise ModelChanged(moved)
    return assignments, [_result(leaf, snapshot, tracer) for leaf in (*leaves, *returned)]


def _result(leaf: Any, snapshot: Snapshot, tracer: Tracer) -> Any:
    if (number := snapshot.state.number_of(leaf)) is not None:
        return _Branch(number)
    if is_on_device(leaf):
        return tracer.view_of(leaf)
    if type(leaf) in PLAIN or isinstance(leaf, torch.SymInt | torch.SymFloat):
        return as_number(leaf)
    if isinstance(leaf, torch.SymBool):
        return bool(leaf)
    raise NoVariantError(f"it keeps a new {type(leaf).__name__} for the next step")
