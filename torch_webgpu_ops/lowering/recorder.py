"""Runs one ATen op on meta tensors, and writes down the steps that it takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ..errors import InvalidArgumentError, NoVariantError, WebGPUError
from ..ir.step import Step
from ..ir.view import View
from ..planner.profile import DeviceProfile
from ..runtime.planning import torch_dtype
from ..runtime.settings import Settings
from .table import LOWERINGS, aten, functional_twin, is_composite, out_names
from .tape import ACTIVE, Tape, view_of

_META = torch.device("meta")
# They touch no element, as views do not.
_FREE = {
    getattr(aten, name)
    for name in """
    _unsafe_view empty empty_like empty_permuted empty_strided new_empty new_empty_strided sym_numel
    sym_size sym_storage_offset sym_stride unsafe_split unsafe_split_with_sizes
    """.split()
}


@dataclass(frozen=True)
class Recording:
    steps: tuple[Step, ...]
    results: Any  # As the op returns them, with views for tensors.
    sizes: Mapping[int, int]  # The bytes of each storage that it makes.


def is_view(value: Any) -> bool:
    return isinstance(value, View)


def views_in(values: Any) -> list[View]:
    return [leaf for leaf in tree_leaves(values, is_view) if is_view(leaf)]


def record(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], profile: DeviceProfile, settings: Settings
) -> Recording:
    """Device tensors come as views whose slots count from 0. Raises NoVariantError if it has no lowering."""
    tape, ends = Tape(profile, settings), dict[int, int]()
    for view in views_in((args, kwargs)):
        ends[view.slot] = max(ends.get(view.slot, 0), view.extent[1] * torch_dtype(view.dtype).itemsize)
    tape.storages += [torch.UntypedStorage(ends[slot], device="meta") for slot in range(len(ends))]

    def as_meta(view: Any) -> Any:
        if not is_view(view):
            return view
        empty = torch.empty(0, dtype=torch_dtype(view.dtype), device="meta")
        return empty.set_(tape.storages[view.slot], view.offset, view.shape, view.strides)

    token = ACTIVE.set(tape)
    try:
        # A caller may have switched dispatch modes off, and nothing would be written down.
        with (
            torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.Python, False),
            torch._C._AutoDispatchBelowADInplaceOrView(),
        ):
            results = _Recorder().call(op, *tree_map(as_meta, (args, kwargs), is_leaf=is_view))
        views = tree_map(lambda value: view_of(value) if torch.is_tensor(value) else value, results)
    finally:
        ACTIVE.reset(token)
    sizes = {slot: storage.nbytes() for slot, storage in enumerate(tape.storages) if slot not in ends}
    steps = [replace(step, sources=(op_name(op),)) for step in tape.steps]
    return Recording(tuple(steps), views, sizes)


def require_first_device(device: torch.device | None) -> None:
    if device is not None and device.type == "webgpu" and device.index:
        raise InvalidArgumentError(
            f"there is no {device}: a process has one adapter, which TORCH_WEBGPU_ADAPTER picks"
        )


def op_name(op: OpOverload) -> str:
    return str(op.overloadpacket).removeprefix("webgpu.").removeprefix("webgpu_private.")


def _infer(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    try:
        return op(*args, **kwargs)
    except WebGPUError:
        raise
    except Exception as fault:  # If the call is wrong, the CPU says so in torch's usual words.
        cause = "only the data tells its size" if isinstance(fault, NotImplementedError) else fault
        raise NoVariantError(f"its result cannot be laid out beforehand: {cause}") from None


def _on_own_storage(result: torch.Tensor) -> torch.Tensor:
    """Some meta kernels hand back their argument, or keep its gaps and its offset."""
    storage = result.untyped_storage()
    is_own = storage not in ACTIVE.get().storages and storage.nbytes() == result.nbytes
    return result if is_own else torch.empty_like(result)


class _Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(op, args, kwargs or {})

    def call(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if kwargs.get("device") is not None and kwargs["device"].type == "webgpu":
            require_first_device(kwargs["device"])
            kwargs = {**kwargs, "device": _META}
        if kwargs.get("device") != _META and not any(
            getattr(v, "is_meta", False) for v in tree_leaves((args, kwargs))
        ):
            return op(*args, **kwargs)  # Arithmetic on constants.
        if kwargs.get("device", _META) not in (None, _META) or kwargs.get("layout") not in (
            None,
            torch.strided,
        ):
            raise NoVariantError("its result is not a dense tensor on the device")
        if op in LOWERINGS:
            out = _infer(op, args, kwargs)
            if not op._schema.is_mutable:
                out = tree_map_only(torch.Tensor, _on_own_storage, out)
            with self:
                LOWERINGS[op](out, *args, **kwargs)
            return out
        if op.namespace == "prims":
            with self:
                return op.impl_aten(*args, **kwargs)
        if is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        if op.is_view or op.overloadpacket in _FREE:
            return _infer(op, args, kwargs)
        if (twin := functional_twin(op)) and not out_names(op):
            return self._in_place(twin, args, kwargs)
        raise NoVariantError(f"there is no kernel for {op}")

    def _in_place(self, twin: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor:
        target, result = args[0], self.call(twin, args, kwargs)
        if result.shape != target.shape or not torch.can_cast(result.dtype, target.dtype):
            raise NoVariantError("the result does not fit the tensor that it is to replace")
        written: torch.Tensor = self.call(aten.copy_.default, (target, result), {})
        return written
