"""Lowers a run of graph nodes to steps, by joining the recordings that eager mode would make of each."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map

from ..device.storage import NAME
from ..errors import NoVariantError
from ..ir.step import Step
from ..lowering.recorder import Recording, is_view, record, views_in
from ..lowering.table import aten
from ..planner.profile import DeviceProfile
from ..runtime.schedule import plan_step
from ..runtime.settings import Settings

_MAX_RECORDINGS = 4096
_recordings: dict[tuple[Any, ...], Recording] = {}
# Our strides may differ from those that were traced, and in a functional graph a copy is as good as a view.
STAND_INS: dict[Any, Any] = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
}


class Unrecordable(Exception):
    """A node must run by itself: it has no kernel, or it works on the CPU."""

    def __init__(self, node: Node) -> None:
        self.node = node


def is_number(value: Any) -> bool:
    """A CPU tensor of no axes counts as one: torch lets it mix with tensors of any device."""
    if isinstance(value, torch.Tensor):
        return value.is_cpu and value.dim() == 0
    return isinstance(value, int | float | None)


class Capture:
    def __init__(
        self, given: Mapping[Node, Any], first_slot: int, profile: DeviceProfile, settings: Settings
    ) -> None:
        """`given` has a view for each device tensor. Storages are numbered on from `first_slot`."""
        self.values = dict(given)
        self.steps: list[Step] = []
        self.sizes: dict[int, int] = {}
        self._first_slot, self._profile, self._settings = first_slot, profile, settings
        self._foreign = {node for node, value in given.items() if not is_view(value) and not is_number(value)}

    def add(self, node: Node) -> None:
        if not self._foreign.isdisjoint(node.all_input_nodes):
            raise Unrecordable(node)
        args, kwargs = map_arg((node.args, node.kwargs), self.values.__getitem__)
        try:
            self.values[node] = self._evaluate(
                node, _plain(args), {key: _plain(v) for key, v in kwargs.items()}
            )
        except NoVariantError:
            raise Unrecordable(node) from None

    def _evaluate(self, node: Node, args: Any, kwargs: dict[str, Any]) -> Any:
        op: Any = node.target
        if op is operator.getitem:
            return args[0][args[1]]
        if op is aten._assert_tensor_metadata.default:
            return None
        if not views_in((args, kwargs)) and getattr(kwargs.get("device"), "type", None) != NAME:
            if any(map(torch.is_tensor, tree_leaves(node.meta.get("val")))):
                raise NoVariantError("it makes a tensor on the CPU")
            return op(*args, **kwargs)  # Arithmetic on sizes.
        if not isinstance(op, OpOverload) or (op._schema.is_mutable and not is_view(args[0])):
            raise NoVariantError("it is no op on device tensors")
        return self._splice(STAND_INS.get(op, op), args, kwargs)

    def _splice(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        own = list(dict.fromkeys(view.slot for view in views_in((args, kwargs))))
        recording = self._record(
            op, *_renamed((args, kwargs), {slot: index for index, slot in enumerate(own)})
        )
        slots = dict(enumerate(own))
        for slot, size in recording.sizes.items():
            slots[slot] = self._first_slot + len(self.sizes)
            self.sizes[slots[slot]] = size
        self.steps += [step.renamed(slots) for step in recording.steps]
        return _renamed(recording.results, slots)

    def _record(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Recording:
        profile, settings = self._profile, self._settings
        numbers = [
            (leaf.dtype, leaf.item())
            for leaf in tree_leaves((args, kwargs), is_view)
            if torch.is_tensor(leaf)
        ]
        key = (
            op,
            repr((args, kwargs, numbers)),
            settings.catalog,
            settings.variant,
            profile,
            torch.get_default_dtype(),
        )
        if key not in _recordings:
            recording = record(op, args, kwargs, profile, settings)
            for step in recording.steps:
                plan_step(step, profile, settings)  # Raises if no variant takes it.
            if len(_recordings) >= _MAX_RECORDINGS:
                _recordings.clear()
            _recordings[key] = recording
        return _recordings[key]


def _plain(value: Any) -> Any:
    """Without FX's own kinds of list."""
    return (
        [_plain(item) for item in value]
        if isinstance(value, Sequence) and not isinstance(value, str) and not is_view(value)
        else value
    )


def _renamed(values: Any, slots: Mapping[int, int]) -> Any:
    return tree_map(
        lambda value: value._replace(slot=slots[value.slot]) if is_view(value) else value,
        values,
        is_leaf=is_view,
    )
