"""Runs Python on tensors that have no values, and writes their ops into one graph.

Their sizes may be symbolic numbers, so a branch on a length leaves a guard, as it does inside a lowering.
"""

import gc
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

import torch

from ... import signals, torch_private
from ...device.storage import DEVICE, NAME, buffer_of, is_on_device
from ...device.transfer import download, upload
from ...errors import NoVariantError, WebGPUError
from ...ir.graph import Graph
from ...ir.view import View
from ...lowering.modes import active
from ...lowering.sym_nodes import for_torch
from ...lowering.table import LOWERINGS, SYNONYMS, aten, is_composite, is_in_place
from ...planner.layout import BINDING_ALIGNMENT
from ...runtime.signature import CpuNumber
from ...runtime.tensors import torch_dtype, view_in
from ...symbolic.numbers import as_number, specialized
from ...torch_private import OpOverload, TorchDispatchMode, make_wrapper, schema_of, tree_leaves
from ..splice import Splicer
from .kinds import is_trusted

_READS = (aten.item, aten.is_nonzero, aten._local_scalar_dense, aten.equal, aten.nonzero, aten._assert_async)
_NAMESPACES = ("aten", "prims", "webgpu", "webgpu_private")
# From Python 3.12 on, switching tracing off and on rewrites all code. This one only follows no frame.
_NO_FOLLOWER: Any = getattr if sys.version_info >= (3, 12) else None
_READ_BACK = "its Python looks at a value that is on the GPU"
_is_tracing = ContextVar("is_tracing", default=False)
is_tracing = _is_tracing.get  # Whether this thread's tensors have no values to look at.


class Traced(torch.Tensor):
    place: View

    def __new__(cls, place: View) -> "Traced":
        shape, strides = (list(map(for_torch, numbers)) for numbers in (place.shape, place.strides))
        dtype = torch_dtype(place.dtype)
        tensor = make_wrapper(cls, shape, strides, for_torch(place.offset), dtype=dtype, device=DEVICE)
        tensor.place = place
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *call: object, **keywords: object) -> NoReturn:  # type: ignore[override]
        raise WebGPUError("this tensor was kept from a step that was only traced, so it has no values")

    def tolist(self, *args: object, **kwargs: object) -> NoReturn:
        raise NoVariantError(_READ_BACK)

    numpy = tolist

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({self.dtype}, {self.dim()} axes)"


class Tracer(TorchDispatchMode):
    """A mode that joins each op to the graph, whose last input is to hold `constants()`."""

    def __init__(self, graph: Graph, slots: Mapping[int, int], on_cpu: Sequence[torch.Tensor]) -> None:
        """Real tensors may take part too: those whose handle's id is in `slots`, and those `on_cpu`."""
        super().__init__()
        self._splicer, self._slots = Splicer(graph), slots
        self._inputs = {tensor.untyped_storage() for tensor in on_cpu}  # The CPU storages that it may read.
        self._made: set[torch.UntypedStorage] = set()
        self._constants = bytearray()
        self._living: weakref.WeakValueDictionary[int, Traced] = weakref.WeakValueDictionary()
        self._fault: Exception | None = None

    @signals.contextmanager
    def running(self) -> Iterator[None]:
        was_caching, token = torch.is_autocast_cache_enabled(), _is_tracing.set(True)
        torch.set_autocast_cache_enabled(False)
        try:
            with torch_private.below_autograd(), active(self):
                yield
        finally:
            _is_tracing.reset(token)
            torch.set_autocast_cache_enabled(was_caching)
        if self._fault:  # The traced code has caught it, and gone a way that it would not have gone.
            raise self._fault

    def constants(self) -> torch.Tensor | None:
        return upload(torch.frombuffer(self._constants, dtype=torch.uint8)) if self._constants else None

    def require_no_leak(self) -> None:
        for generation in (0, 2):  # The youngest is quick, and usually enough.
            if self._living:
                gc.collect(generation)
        if self._living:
            raise NoVariantError("it stores a tensor outside the model and its cache")

    def for_python(self, value: object) -> object:
        if isinstance(value, View):
            tensor = Traced(value)
            self._living[id(tensor)] = tensor
            return tensor
        return tuple(map(self.for_python, value)) if type(value) is list else for_torch(value)

    def view_of(self, tensor: torch.Tensor) -> View:
        if isinstance(tensor, Traced):
            return tensor.place
        if (slot := self._slots.get(id(buffer_of(tensor).handle))) is None:
            raise NoVariantError("it uses a tensor from outside the model and its cache")
        return view_in(tensor, slot)

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Sequence[object] = (), kwargs: Any = None
    ) -> object:
        follower = sys.gettrace()
        try:
            if all(is_trusted(kind.__module__) for kind in types):
                sys.settrace(_NO_FOLLOWER)  # Our own work needs no watching, which would triple its time.
            return self._call(op, types, args, kwargs or {})
        except Exception as fault:
            self._fault = self._fault or fault
            raise
        finally:
            sys.settrace(follower)

    def _call(self, op: OpOverload, types: Any, args: Sequence[Any], kwargs: dict[str, object]) -> object:
        if wrapper := next((kind for kind in types if kind is not Traced), None):
            with active(self):
                return wrapper.__torch_dispatch__(op, types, args, kwargs)
        leaves = tree_leaves((args, kwargs))
        devices = {leaf.type for leaf in leaves if isinstance(leaf, torch.device)}
        homes = {leaf.device.type for leaf in leaves if isinstance(leaf, torch.Tensor)}
        if NAME not in devices | homes:
            return self._on_cpu(op, args, kwargs)
        if op.overloadpacket in _READS or (devices - {NAME} and NAME in homes):
            raise NoVariantError(_READ_BACK)
        if is_composite(op) and (devices or op.overloadpacket in (aten.to, aten.type_as)):
            with active(self):  # Only here is it known whether anything moves.
                return op.decompose(*args, **kwargs)
        if op.namespace not in _NAMESPACES and op not in LOWERINGS and op.name() not in SYNONYMS:
            raise NoVariantError(f"{op} is defined in Python that cannot be watched")
        if op is aten.lift_fresh.default:
            return self.for_python(self._constant(download(args[0])))
        if op is aten._to_copy.default and args[0].is_cpu:
            return self.for_python(self._constant(self._on_cpu(op, args, kwargs | {"device": None})))
        if op is aten.detach_.default:
            return args[0]
        if torch.Tag.inplace_view in op.tags:
            raise NoVariantError(f"{op} changes a tensor's shape in place")
        operands = list(map(self._for_graph, args))
        results = self._splicer.add(op, operands, {k: self._for_graph(v) for k, v in kwargs.items()})
        return args[0] if is_in_place(op) else self.for_python(results)

    def _for_graph(self, value: object) -> object:
        if isinstance(value, list | tuple):
            return list(map(self._for_graph, value))
        if not isinstance(value, torch.Tensor):
            return as_number(value)
        if is_on_device(value):
            return self.view_of(value)
        self._require_known(value)
        return self._constant(value) if value.dim() else CpuNumber(value.dtype, value.item())

    def _constant(self, tensor: torch.Tensor) -> View:
        """Adds a constant. The result is a copy that may be written to, which fusion removes if it is not."""
        dense = tensor.clone(memory_format=torch.contiguous_format)
        slot, offset = self._splicer.graph.inputs - 1, len(self._constants) // dense.itemsize
        data = dense.flatten().view(torch.uint8).numpy().tobytes()
        self._constants += data + bytes(BINDING_ALIGNMENT - len(data) % BINDING_ALIGNMENT)
        return self._splicer.add(aten.clone.default, [view_in(dense, slot)._replace(offset=offset)], {})

    def _on_cpu(self, op: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> Any:
        """Runs the op now and never again, so it must give the same at every call."""
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        for tensor in tensors if op is not aten.lift_fresh.default else ():
            self._require_known(tensor)
        writes_state = schema_of(op).is_mutable and tensors and tensors[0].untyped_storage() in self._inputs
        if writes_state or torch.Tag.nondeterministic_seeded in op.tags:
            raise NoVariantError(f"it runs {op} on the CPU")
        args, kwargs = torch_private.tree_map(lambda value: specialized(as_number(value)), (args, kwargs))
        results = op(*args, **kwargs)
        self._made.update(leaf.untyped_storage() for leaf in tree_leaves(results) if torch.is_tensor(leaf))
        return results

    def _require_known(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage not in self._inputs and storage not in self._made:
            raise NoVariantError(f"it uses a large or an outside tensor on {tensor.device}")
