"""Runs a Python function as one program. The Python itself runs only when no program fits.

The function takes a model and a state, which may be any objects that hold tensors and numbers, and returns a
list of tensors. What it assigns to either is assigned again by every replay.
Dynamo's guards and transformers' glue would run at every token, and take longer than the GPU does.
"""

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...cache import Cache
from ...device.results import new_buffers, results_in
from ...device.storage import NAME, buffer_of
from ...errors import BadIndexError, DeviceError, InvalidArgumentError, NoVariantError, ShaderError
from ...gpu.context import current_gpu
from ...gpu.native import Handle
from ...ir.graph import Graph
from ...runtime import executor
from ...runtime.bound import BoundProgram, RepeatedProgram
from ...runtime.context import current_context
from ...runtime.program import Call
from ...runtime.program_cache import find, make
from ...runtime.settings import current_settings
from ...signals import reraise_if_from_handler
from ...torch_private import MODULE_CONTENTS, MODULE_FORWARD_HOOKS, global_forward_hooks, is_watched
from .chain import Chain, Started
from .effects import ModelChanged, Undo, trace_effects
from .reads import Reads
from .snapshot import ModelParts, Snapshot
from .state import Cell, Container, read, write
from .structure import Structure

M = TypeVar("M", bound=torch.nn.Module)
S = TypeVar("S")
_FREE_TRACES, _CALLS_A_TRACE = 6, 64  # A function that needs more is faster without.
_BOOKKEEPING = vars(torch.nn.Module()).keys() - {"training", *MODULE_CONTENTS, *MODULE_FORWARD_HOOKS}
_READS = Cache[Reads](64)  # The keys are a function and an outline.


@dataclass
class _Memory:
    """What is known of a model from call to call."""

    lock: contextlib.AbstractContextManager[object] = field(default_factory=threading.RLock)
    assigned: dict[Hashable, Cell] = field(default_factory=dict)  # Its cells that a function assigns to.
    structure: Structure | None = None
    has_hooks: bool = False


_MEMORIES: WeakKeyDictionary[torch.nn.Module, _Memory] = WeakKeyDictionary()


def _memory_of(model: torch.nn.Module) -> _Memory:
    return _MEMORIES.get(model) or _MEMORIES.setdefault(model, _Memory())


@dataclass(frozen=True)
class Conventions:
    """What the caller knows about the keys and attributes in its models and states."""

    growing: Mapping[Hashable, int]  # Integers that keep changing, and tensors that do along that axis.
    appended: Collection[Hashable] = ()  # Tensors that are written only where nothing valid was.
    skipped: Collection[Hashable] = ()  # The parts of the model that the function does not look at.
    pure_hooks: tuple[str, ...] = ()  # Packages whose forward hooks may be traced like any other code.
    is_read_next: bool = False  # Whether a read follows each call, whose submit can take its work along.


def lock_of(model: torch.nn.Module) -> contextlib.AbstractContextManager[object]:
    """Returns the lock that keeps other threads out while a trace has tensors without values in the model."""
    return _memory_of(model).lock


def forgive() -> None:
    """Drops any complaint about the data of calls that are left unfinished."""
    with contextlib.suppress(BadIndexError, InvalidArgumentError):
        current_gpu().synchronize()


class Replay(Generic[M, S]):
    """The calls of one loop. Between them the state may change, but nothing else without `is_current`."""

    def __init__(self, function: Callable[[M, S], list[Tensor]], model: M, conventions: Conventions) -> None:
        self._function, self._model, self._conventions = function, model, conventions
        self._memory, self._reads = _memory_of(model), Reads()
        self._lock = lock_of(model)
        self._root: list[Any] = [None]  # The one cell that holds the state.
        self._calls = self._traces = 0
        self._undo: Undo = []
        self._queued, self._repeated = BoundProgram(), RepeatedProgram()
        self.forget()

    def forget(self) -> None:
        self._parts: ModelParts | None = None
        self._last: tuple[Snapshot, Call] | None = None

    def run(self, state: S) -> list[Tensor]:
        """Returns the results. Raises NoVariantError, with nothing done, if it cannot be replayed."""
        self._root[0] = state
        with self._lock:
            if repeat := self._repeat():
                return self.finish(self._start_again(*repeat))
            return self.finish(self._start(*self._look_up(), self._queued))

    def run_ahead(self, state: S, is_state_kept: bool) -> Started | None:
        """Starts a call, but only one that needs no new program, and that may be left unfinished."""
        self._root[0] = state
        with self._lock:
            try:
                snapshot, call = self._repeat() or self._find()
            except NoVariantError:
                return None
            if call is None or not self._can_undo(snapshot, call, is_state_kept):
                return None
            return self._start_again(snapshot, call)

    def chain(self) -> Chain | None:
        """Returns a chain of the last program, if any number of its calls may be left unfinished."""
        with self._lock:
            last, self._last = self._last, None
            if not (last and self._is_fresh(last[0])):
                return None
            self._last = last
            return Chain(*last, self._start_again) if self._can_undo(*last, is_state_kept=True) else None

    def finish(self, started: Started) -> list[Tensor]:
        """Makes the call's assignments, and returns its results."""
        snapshot, call, made = started
        with self._lock:
            with current_gpu().lock:
                results = iter(results_in(made, call, snapshot.tensors.by_slot)[1:])
            self._undo = call.results[0].apply(snapshot, results)
        return list(results)

    def run_undoably(self, state: S) -> list[Tensor]:
        """Does as `run` does, but also refuses a call that `swap` could not take back."""
        self._root[0] = state
        with self._lock:
            snapshot, call = self._repeat() or self._look_up()
            if not self._can_undo(snapshot, call, is_state_kept=True):
                raise NoVariantError("it overwrites its state in place")
            return self.finish(self._start_again(snapshot, call))

    def only_appended_to(self, containers: Collection[Container]) -> bool:
        """Whether the last call wrote only to appended tensors, and assigned only in these containers."""
        if not (self._last and self._can_undo(*self._last, is_state_kept=True)):
            return False
        return set(map(id, containers)).issuperset(id(owner) for owner, _, _ in self._undo)

    def swap(self) -> None:
        """Puts back what the last call's assignments replaced. Done a second time, it assigns again."""
        with self._lock:
            undo, self._undo = self._undo, [(owner, key, read(owner, key)) for owner, key, _ in self._undo]
            for owner, key, value in undo:
                write(owner, key, value)

    def _can_undo(self, snapshot: Snapshot, call: Call, is_state_kept: bool) -> bool:
        written = call.program.written_inputs
        if not is_state_kept and not self._memory.assigned:
            return not written or written[0] >= len(snapshot.parts.tensors.handles)
        return snapshot.slots_under(self._conventions.appended).issuperset(written)

    def _is_fresh(self, snapshot: Snapshot) -> bool:
        """Refreshes it. An interruption must leave none half refreshed, so `_last` is None meanwhile."""
        return snapshot.signature[1] is current_context() and snapshot.refresh()

    def _repeat(self) -> tuple[Snapshot, Call] | None:
        """Returns a call of the last program, if that still fits."""
        last, self._last = self._last, None
        if not (last and self._is_fresh(last[0])):
            return None
        return (last[0], call) if (call := last[1].program.call(last[0].numbers)) else None

    def _look_at_model(self) -> None:
        """Finds its tensors, and notes whether the model or anything else that was read has changed."""
        skipped = frozenset({*self._conventions.skipped, *_BOOKKEEPING, *self._memory.assigned})
        structure = self._memory.structure
        found = structure.find(self._model) if structure and structure.skipped == skipped else None
        if not (structure and found):
            structure = self._memory.structure = Structure(self._model, None, skipped)
            if not (found := structure.find(self._model)):
                raise NoVariantError("the model changes whenever it is looked at")
            tables = (found[at] for at, name in enumerate(structure.names) if name in MODULE_FORWARD_HOOKS)
            hooks = (hook for table in tables if isinstance(table, OrderedDict) for hook in table.values())
            self._memory.has_hooks = any(map(self._is_users, hooks))
        key = self._function, structure.outline
        if not ((reads := _READS[key]) and reads.are_unchanged()):
            reads = _READS.put(key, Reads())
        self._parts, self._reads = ModelParts(structure, found), reads

    def _is_users(self, hook: object) -> bool:
        return not str(getattr(hook, "__module__", "")).startswith(self._conventions.pure_hooks)

    def is_current(self) -> bool:
        """Whether all that the last call took for granted still holds. If not, the next call adapts."""
        with self._lock:
            if self._parts and not (self._parts.structure.find(self._model) and self._reads.are_unchanged()):
                self.forget()
                return False
        return True

    def _find(self) -> tuple[Snapshot, Call | None]:
        if is_watched():
            raise NoVariantError("a mode or a tracer of torch's is to see each op")
        if self._parts is None:
            self._look_at_model()
        assert self._parts
        if self._memory.has_hooks or any(map(self._is_users, global_forward_hooks())):
            raise NoVariantError("it has a forward hook, which is to run at every step")
        # Traced Python sees more of torch's state than a lowering does.
        autocast = torch.is_autocast_enabled(NAME) and torch.get_autocast_dtype(NAME)
        context = self._reads, current_context(), autocast, torch.get_default_device()
        snapshot = Snapshot(self._parts, [(self._root, 0), *self._memory.assigned.values()], context)
        if isinstance(call := find(snapshot.signature), str):
            raise NoVariantError(call)
        return snapshot, call

    def _look_up(self) -> tuple[Snapshot, Call]:
        try:
            return self._find_or_trace()
        except BaseException:
            self.forget()
            raise

    def _find_or_trace(self) -> tuple[Snapshot, Call]:
        while True:
            snapshot, known = self._find()
            if known:
                return snapshot, known
            self._traces += 1
            if self._traces > _FREE_TRACES + self._calls // _CALLS_A_TRACE:
                raise NoVariantError("it would need a new program for nearly every step")
            try:
                dynamic = snapshot.dynamic(self._conventions.growing)
                call = make(snapshot.signature, self._lower, snapshot, dynamic=dynamic)
            except ModelChanged as change:
                self._memory.assigned.update(((id(owner), key), (owner, key)) for owner, key in change.cells)
                self.forget()
                continue
            if isinstance(call, str):
                raise NoVariantError(call)
            return snapshot, call

    def _lower(self, arguments: list[object], snapshot: Snapshot) -> tuple[Graph, list[object]]:
        graph = Graph(current_context().target(), len(snapshot.tensors.handles) + 1)
        call = functools.partial(self._function, self._model, self._root[0])
        try:
            return graph, trace_effects(call, snapshot, arguments, graph, self._reads)
        except (NoVariantError, ModelChanged, DeviceError, ShaderError):
            raise
        except Exception as fault:  # If the call itself is wrong, plain Python will say so.
            reraise_if_from_handler(fault)
            raise NoVariantError(f"tracing it raised {type(fault).__name__}: {fault}") from None

    def _start_again(self, snapshot: Snapshot, call: Call, handles: list[Handle] | None = None) -> Started:
        """A chain passes its own handles, and ends with a read."""
        self._repeated.is_read_next = self._conventions.is_read_next or handles is not None
        return self._start(snapshot, call, self._repeated, handles)

    def _start(
        self, snapshot: Snapshot, call: Call, bound: BoundProgram, handles: list[Handle] | None = None
    ) -> Started:
        gpu, settings, constants = current_gpu(), current_settings(), call.results[0].constants
        table = [
            *(handles or snapshot.tensors.handles),
            None if constants is None else buffer_of(constants).handle,
        ]
        with gpu.lock:
            made = new_buffers(gpu, call, table)
            kernels = executor.run(gpu, call, table, settings.is_timed, bound)
        self._last, self._calls = (snapshot, call), self._calls + 1
        settings.announce(kernels)
        return Started(snapshot, call, made)
