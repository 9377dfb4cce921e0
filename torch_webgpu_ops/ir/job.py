"""A job: for each position in a shape, evaluate expressions and store them."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..planner.templates.functions import collapse
from .node import Node, in_order, kind_of
from .view import View


@dataclass(frozen=True)
class Store:
    view: View
    value: Node
    scatter: tuple[Node, ...] = ()  # How far an index moves the position, and whether it is in range.
    combines: str | None = None  # The op that joins the value to what is there, if it does not replace it.

    @classmethod
    def of(
        cls, view: View, value: Node, scatter: tuple[Node, ...] = (), combines: str | None = None
    ) -> "Store":
        """Makes a store that converts the value to the view's dtype."""
        stored = value.cast("bool") if view.dtype == "bool" else value.as_kind(kind_of(view.dtype))
        is_rounded_anyway = stored.op == "narrow" and stored.detail == view.dtype and not combines
        return cls(view, stored.args[0] if is_rounded_anyway else stored, scatter, combines)


@dataclass(frozen=True, eq=False)
class Job:
    """Every view in it has its shape. A store that does not move along a row happens once for the row."""

    stores: tuple[Store, ...]
    row_axes: int = 0  # How many of the last axes `reduce` nodes run over.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stores[0].view.shape

    @property
    def outer_axes(self) -> int:
        return len(self.shape) - self.row_axes

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def row_length(self) -> int:
        return math.prod(self.shape[self.outer_axes :])

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return in_order(node for store in self.stores for node in (store.value, *store.scatter))

    @functools.cached_property
    def loads(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "load"]

    @functools.cached_property
    def views(self) -> list[View]:
        read = [node.detail for node in self.nodes if node.op in ("load", "position")]
        return list(dict.fromkeys([*(store.view for store in self.stores), *read]))

    @functools.cached_property
    def phases(self) -> list[list[Node]]:
        """The reductions, grouped so that each needs only those of earlier groups."""
        depth: dict[Node, int] = {}
        for node in self.nodes:
            depth[node] = max((depth[arg] for arg in node.args), default=0) + (node.op == "reduce")
        reductions = [node for node in self.nodes if node.op == "reduce"]
        return [[node for node in reductions if depth[node] == d + 1] for d in range(max(depth.values()))]

    @property
    def is_copy(self) -> bool:
        """Whether it only moves elements from one view to another."""
        store, value = self.stores[0], self.stores[0].value
        is_plain = len(self.stores) == len(self.nodes) == 1 and not self.row_axes
        return is_plain and value.op == "load" and value.detail.dtype == store.view.dtype

    @property
    def has_float64(self) -> bool:
        return any(node.kind == "f64" for node in self.nodes)

    @property
    def fits_a_port(self) -> bool:
        """Whether it is one expression with no fault, loop or float64, which reduces one row at most."""
        store = self.stores[0]
        if self.row_axes and (self.numel != self.row_length or self.is_per_row(store.view)):
            return False
        is_plain = len(self.stores) == 1 and not store.scatter
        return (
            is_plain and not self.has_float64 and not any(n.op == "checked" or n.has_loop for n in self.nodes)
        )

    @property
    def pair_gap(self) -> int:
        """In an output's port, how far apart the two results lie that each element needs, or else 0."""
        return next((node.detail.gap for node in self.nodes if node.op == "stored_value" and node.detail), 0)

    def is_per_row(self, view: View) -> bool:
        return self.row_axes > 0 and self.row_length != 1 and not any(view.steps[self.outer_axes :])

    def rewrite(self, change: Callable[[Node], Node]) -> "Job":
        """`change` gets each node after its arguments have been changed."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            args = tuple(new[arg] for arg in node.args)
            new[node] = change(node if args == node.args else Node(node.op, node.kind, args, node.detail))
        stores = (
            Store(store.view, new[store.value], tuple(new[node] for node in store.scatter), store.combines)
            for store in self.stores
        )
        return Job(tuple(stores), self.row_axes)

    def map_views(self, change: Callable[[View], View]) -> "Job":
        new = {view: change(view) for view in self.views}

        def move(node: Node) -> Node:
            has_view = node.op in ("load", "position")
            return Node(node.op, node.kind, node.args, new[node.detail]) if has_view else node

        stores = (replace(store, view=new[store.view]) for store in self.rewrite(move).stores)
        return Job(tuple(stores), self.row_axes)

    def permute(self, order: Sequence[int]) -> "Job":
        return self.map_views(lambda view: view.permute(order))

    def simplified(self) -> "Job":
        """The same work on the fewest axes, walked in the order of memory."""
        lead = self.views[0]
        if self.row_axes:
            lead = max(self.views, key=lambda view: sum(map(bool, view.steps)))
        outer = [axis for axis in lead.memory_order if axis < self.outer_axes]
        groups = [outer] + [[axis for axis in lead.memory_order if axis not in outer]] * (self.row_axes > 0)
        spaces = [
            collapse([self.shape[a] for a in axes], [[view.strides[a] for a in axes] for view in self.views])
            for axes in groups
        ]
        shape = tuple(size for space in spaces for size in space["shape"])
        strides = {
            view: tuple(stride for space in spaces for stride in space["strides"][index])
            for index, view in enumerate(self.views)
        }
        job = self.map_views(lambda view: view._replace(shape=shape, strides=strides[view]))
        return Job(job.stores, len(shape) - len(spaces[0]["shape"]))
