"""Traces a function once, and notes what it assigns, so that a replay can assign the same."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import signals
from ...device.storage import is_on_device
from ...errors import NoVariantError
from ...ir.graph import Graph
from ...symbolic.numbers import as_number
from ...torch_private import tree_flatten
from .kinds import ABSENT, PLAIN
from .reads import Reads
from .snapshot import Snapshot
from .state import Cell, Container, State, read, write
from .tracer import Tracer
from .watch import Watch

Undo = list[tuple[Container, Hashable, object]]  # Containers, keys, and the values that were there.


class ModelChanged(Exception):
    """The function assigns to cells of the model that were taken for constants."""

    def __init__(self, cells: list[Cell]) -> None:
        self.cells = cells


@dataclass(frozen=True)
class _Branch:
    """An object that the state had already."""

    number: int


class _Assignment(NamedTuple):
    container: int  # An index among the state's containers; for one of the model's, the complement of a cell.
    key: Hashable
    tree: Any  # Torch's `TreeSpec` of nested tuples, lists and dicts, or None for a single value.

    def owner(self, state: State) -> Container:
        return state.containers[self.container] if self.container >= 0 else state.owners[~self.container]


@dataclass(frozen=True)
class Effects:
    """The first of a program's results. Then come the leaves that it assigns, and what is returned."""

    assignments: list[_Assignment]
    constants: Tensor | None

    def apply(self, snapshot: Snapshot, results: Iterator[object]) -> Undo:
        state = snapshot.state
        undo: Undo = []
        leaves = (state.branches[x.number] if type(x) is _Branch else x for x in results)
        for assignment in self.assignments:
            owner, (_, key, tree) = assignment.owner(state), assignment
            value = tree.unflatten([next(leaves) for _ in range(tree.num_leaves)]) if tree else next(leaves)
            undo.append((owner, key, read(owner, key)))
            write(owner, key, value)
        return undo


def _containers(snapshot: Snapshot) -> list[Container]:
    return snapshot.state.containers + snapshot.parts.containers()


def _copies(snapshot: Snapshot) -> list[dict[Hashable, object]]:
    """Copies each container, but for what the function does not look at: other threads may write that."""
    copies = [dict(enumerate(c) if isinstance(c, list) else c.items()) for c in _containers(snapshot)]
    for copy in copies[len(snapshot.state.containers) :]:
        for key in copy.keys() & snapshot.parts.structure.skipped:
            del copy[key]
    return copies


def _changed_keys(before: dict[Hashable, object], after: dict[Hashable, object]) -> list[Hashable]:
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
    call: partial[list[Tensor]], snapshot: Snapshot, arguments: list[object], graph: Graph, reads: Reads
) -> list[object]:
    """Returns the program's results. The model and the state are left as they were."""
    tracer = Tracer(graph, snapshot.tensors.slots, snapshot.tensors.on_cpu)
    model, structure = snapshot.parts.found[0], snapshot.parts.structure
    watch = Watch(reads, model, structure, map(type, snapshot.state.branches))
    with watch.undoing(), _restored(snapshot):
        assignments, leaves = _run(call, snapshot, arguments, tracer, watch)
    tracer.require_no_leak()
    return [Effects(assignments, tracer.constants()), *leaves]


def _run(
    call: partial[list[Tensor]], snapshot: Snapshot, arguments: list[object], tracer: Tracer, watch: Watch
) -> tuple[list[_Assignment], list[object]]:
    state, containers = snapshot.state, _containers(snapshot)
    for index, argument in zip(snapshot.arguments, arguments, strict=True):
        write(state.owners[index], state.keys[index], tracer.for_python(argument))
    originals = _copies(snapshot)
    with tracer.running(), watch.following(call.func):
        returned = call()
    free = {(id(state.owners[cell]), key): cell for cell, key in enumerate(state.keys)}
    assignments, leaves, moved = [], [], []
    versions = zip(containers, originals, _copies(snapshot), strict=True)
    for index, (container, before, after) in enumerate(versions):
        if isinstance(container, list) and len(before) != len(after):
            raise NoVariantError("it changes the length of a list that it keeps")
        for key in _changed_keys(before, after):
            if index >= len(state.containers) and (id(container), key) not in free:
                moved.append((container, key))
                continue
            place = index if index < len(state.containers) else ~free[id(container), key]
            flat, tree = tree_flatten(after.get(key, ABSENT), lambda part: state.number_of(part) is not None)
            assignments.append(_Assignment(place, key, None if tree.is_leaf() else tree))
            leaves += flat
    if moved:
        raise ModelChanged(moved)
    return assignments, [_result(leaf, snapshot, tracer) for leaf in (*leaves, *returned)]


def _result(leaf: Any, snapshot: Snapshot, tracer: Tracer) -> object:
    if (number := snapshot.state.number_of(leaf)) is not None:
        return _Branch(number)
    if is_on_device(leaf):
        return tracer.view_of(leaf)
    if type(leaf) in PLAIN or isinstance(leaf, torch.SymInt | torch.SymFloat):
        return as_number(leaf)
    if isinstance(leaf, torch.SymBool):
        return bool(leaf)
    raise NoVariantError(f"it keeps a new {type(leaf).__name__} for the next step")
