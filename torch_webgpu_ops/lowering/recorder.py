"""Runs one ATen op on meta tensors, and writes down the steps that it takes."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..errors import InvalidArgumentError, NoVariantError, WebGPUError
from ..gpu.native import OutOfMemoryError
from ..ir.graph import Graph
from ..ir.target import Target
from ..ir.view import View, views_in
from ..planner.templates.functions import largest
from ..runtime.signature import CpuNumber
from ..runtime.tensors import as_stored, is_flagged, resolved, torch_dtype
from ..signals import uninterrupted
from ..symbolic.numbers import as_number, hint, holds_symbolic, specialized
from ..torch_private import OpOverload, TorchDispatchMode, schema_of, tree_leaves, tree_map, tree_map_only
from .modes import active
from .probes import laid_out_as_on_cpu, orders_conflict, require_scalars_to_fit
from .stand_ins import STAND_INS
from .sym_nodes import for_torch
from .table import (
    LAYOUTS,
    LOWERINGS,
    ON_LISTS,
    SHAPE_RULES,
    SYNONYMS,
    Results,
    aten,
    functional_twin,
    is_composite,
    is_in_place,
    lowering_for,
    out_names,
)
from .tape import ACTIVE, Tape, view_of

_META = torch.device("meta")
_MOST_BINDINGS = 256  # One tensor may fill this many, even one that fusion would remove.
# These ops touch no element, as views do not.
_FREE = {
    getattr(aten, name)
    for name in """
    _unsafe_view empty empty_like empty_permuted empty_strided new_empty new_empty_strided sym_numel
    sym_size sym_storage_offset sym_stride unsafe_split unsafe_split_with_sizes
    """.split()
}


@uninterrupted
def record(
    op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object], target: Target
) -> tuple[Graph, Any]:
    """Returns the graph and the op's results. Raises NoVariantError if it has no lowering.

    Device tensors come and go as views, whose slots count from 0.
    """
    args, kwargs = list(args), dict(kwargs)
    for index, parameter in enumerate(schema_of(op).arguments):
        if _is_plain_int(parameter.real_type):
            args[index : index + 1] = specialized(args[index : index + 1])
            kwargs |= {name: specialized(value) for name, value in kwargs.items() if name == parameter.name}
    if holds_symbolic((args, kwargs)):
        # Not all of torch's shape rules take symbolic numbers. If the call is wrong, the second try says so.
        with contextlib.suppress(Exception):
            return _record(op, args, kwargs, target)
    return _record(op, specialized(args), specialized(kwargs), target)


def _is_plain_int(kind: Any) -> bool:
    """Tells an axis or a mode from an integer that may be symbolic, which is a `SymInt` or a `Scalar`."""
    return kind.kind() == "IntType" or any(map(_is_plain_int, kind.containedTypes()))


def _record(op: OpOverload, args: list[Any], kwargs: dict[str, Any], target: Target) -> tuple[Graph, Any]:
    ends: dict[int, list[int]] = {}
    for view in views_in((args, kwargs)):
        ends.setdefault(view.slot, []).append(view.extent[1] * torch_dtype(view.dtype).itemsize)
    tape = Tape(Graph(target, len(ends)), [largest(ends[slot]) for slot in range(len(ends))])

    def on_meta(value: object) -> Any:
        if isinstance(value, View):
            return tape.tensor_at(value)
        if isinstance(value, CpuNumber):
            return tape.cpu_number(value.value, value.dtype)
        return list(map(on_meta, value)) if isinstance(value, list) else for_torch(value)

    recorder, token = _Recorder(holds_symbolic((args, kwargs))), ACTIVE.set(tape)
    try:
        # A caller may have switched dispatch modes off, and nothing would be written down.
        with torch_private.excluding_key(torch.DispatchKey.Python, False), torch_private.below_autograd():
            results = recorder.call(op, on_meta(args), {name: on_meta(v) for name, v in kwargs.items()})
        results = tree_map(lambda v: view_of(v) if torch.is_tensor(v) else as_number(v), results)
    finally:
        ACTIVE.reset(token)
    return tape.graph, results


def require_first_device(device: torch.device | None) -> None:
    if device is not None and device.type == "webgpu" and device.index:
        raise InvalidArgumentError(
            f"there is no {device}: a process has one adapter, which TORCH_WEBGPU_ADAPTER picks"
        )


def op_name(op: OpOverload) -> str:
    return str(op.overloadpacket).removeprefix("webgpu.").removeprefix("webgpu_private.")


def _on_fresh_storage(result: Tensor) -> Tensor:
    """Replaces the result if its meta kernel handed back an argument, or kept its gaps or a lazy sign."""
    storage = result.untyped_storage()
    is_fresh = storage not in ACTIVE.get().slots and storage.nbytes() == result.numel() * result.itemsize
    return result if is_fresh and not is_flagged(result) else torch.empty_like(as_stored(result))


def _require_possible_size(results: Results) -> None:
    """Refuses a result that no GPU holds. Cutting its work into bindings would take minutes."""
    most = _MOST_BINDINGS * ACTIVE.get().graph.target.profile.limits["maxStorageBufferBindingSize"]
    for result in filter(torch.is_tensor, tree_leaves(results)):
        if (nbytes := hint(as_number(result.untyped_storage().nbytes()))) > most:
            raise OutOfMemoryError(f"a tensor of {nbytes:,} bytes is past this GPU's limit of {most:,}")


def _on_constants(op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Computes the op on the CPU from this call's numbers, which that specializes."""
    specialized(ACTIVE.get().symbolic_numbers_in(tree_leaves((args, kwargs))))
    args, kwargs = tree_map(lambda value: specialized(as_number(value)), (args, kwargs))
    return op(*args, **kwargs)


class _Recorder(TorchDispatchMode):
    def __init__(self, is_symbolic: bool) -> None:
        super().__init__()
        self._is_symbolic = is_symbolic

    def _infer(self, op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        try:
            if not self._is_symbolic:
                return (SHAPE_RULES.get(op) or op)(*args, **kwargs)
            # Only torch's shape rules in Python take symbolic sizes.
            rule = SHAPE_RULES.get(op) or torch_private.python_kernels(op).get(torch.DispatchKey.Meta, op)
            with torch_private.python_dispatcher():
                return rule(*args, **kwargs)
        except WebGPUError:
            raise
        except Exception as fault:  # If the call is wrong, the CPU says so in torch's usual words.
            cause = "only the data tells its size" if isinstance(fault, NotImplementedError) else fault
            raise NoVariantError(f"its result cannot be laid out beforehand: {cause}") from None

    def __torch_dispatch__(self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> object:
        return self.call(op, args, kwargs or {})

    def call(self, op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        """Lowers the op. A step's source is the outermost op that is not merely a name for others."""
        steps, op = ACTIVE.get().graph.steps, SYNONYMS.get(op.name(), op)
        first, result = len(steps), self._lower(op, args, kwargs)
        if not is_composite(op):
            steps[first:] = [replace(step, sources=(op_name(op),)) for step in steps[first:]]
        return result

    def _lower(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        device = kwargs.get("device")
        if device is not None and device.type == "webgpu":
            require_first_device(device)
            device, kwargs = _META, {**kwargs, "device": _META}
        tensors = [value for value in tree_leaves((args, kwargs)) if getattr(value, "is_meta", False)]
        if device != _META and not tensors:
            return _on_constants(op, args, kwargs)
        if device not in (None, _META) or kwargs.get("layout") not in (None, torch.strided):
            raise NoVariantError("its result is not a dense tensor on the device")
        if op in LOWERINGS:
            if any(map(is_flagged, tensors)) and not (is_in_place(op) and is_flagged(args[0])):
                with active(self):
                    args, kwargs = tree_map_only(Tensor, resolved, (args, kwargs))
            out = self._infer(op, args, kwargs)
            _require_possible_size(out)
            require_scalars_to_fit(op, out, args, kwargs)
            if op in LAYOUTS:
                out = LAYOUTS[op](op, out, args, kwargs)
            elif torch.Tag.pointwise in op.tags and not is_in_place(op) and orders_conflict(args):
                out = laid_out_as_on_cpu(op, out, args, kwargs)
            if not is_in_place(op):
                out = tree_map_only(Tensor, _on_fresh_storage, out)
            results = [result for result in tree_leaves(out) if result is not None]
            lowering = lowering_for(op, {tensor.dtype for tensor in (*tensors, *results)})
            with active(self):
                lowering(out, *args, **kwargs)
            return out
        if op in ON_LISTS:
            with active(self):
                return ON_LISTS[op](*args, **kwargs)
        if op.namespace == "prims":
            with active(self):
                return op.impl_aten(*args, **kwargs)
        if is_composite(op):
            with active(self):
                return STAND_INS.get(op, op.decompose)(*args, **kwargs)
        if op.is_view or op.overloadpacket in _FREE:
            return self._infer(op, args, kwargs)
        if (twin := functional_twin(op)) and not out_names(op):
            return self._in_place(twin, args, kwargs)
        raise NoVariantError(f"there is no kernel for {op}")

    def _in_place(self, twin: OpOverload, args: Sequence[Any], kwargs: Mapping[str, object]) -> Tensor:
        target, result = args[0], self.call(twin, args, kwargs)
        if result.shape != target.shape or not torch.can_cast(result.dtype, target.dtype):
            raise NoVariantError("the result does not fit the tensor that it is to replace")
        return self.call(aten.copy_.default, (target, result), {})
