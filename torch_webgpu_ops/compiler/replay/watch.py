"""Follows traced Python line by line, and refuses it before it does what a replay could not repeat.

Python gets a value from its arguments, which are the model and the state, or by a name in its code. So each
name that a line uses must lead to something that `kinds` vouches for, and that is then checked at every call.
Trusted libraries may do as they like, but their names are checked too, since users patch them.
"""

import builtins
import collections
import copy
import functools
import sys
import types
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ... import signals
from ...errors import NoVariantError
from .bytecode import Line, line_of
from .kinds import ABSENT, field_names, fields, is_constant, is_in_c, is_trusted
from .reads import Reads
from .structure import Structure

if TYPE_CHECKING:
    from _typeshed import TraceFunction

# With these, a line may read an attribute that it does not name.
_REFLECTION = {"__dict__", "__getattribute__", "attrgetter", "getattr", "methodcaller", "vars"}
_HOST_RANDOM = ("random", "numpy.random")  # Not even a trusted model may draw from these.
# What runs below these is no part of the step.
_ASIDE = ("importlib._bootstrap", "_frozen_importlib", signals.__name__)
_REPORTERS = ("logging", "warnings")  # Nor is what a trusted library reports, whoever handles it.
_COMPILER = "torch_webgpu_ops.compiler"
_WRAPPERS = (types.MethodType, functools.partial, property, staticmethod, classmethod)
_LIBRARIES = ("transformers", "peft")  # Their registries are watched, unlike torch's many caches.
_Saved = tuple[object, list[object]]  # A copy of an object's items, and its fields.


def _is_registry(value: object) -> bool:
    if type(value) is dict or (isinstance(value, Mapping) and type(value).__module__.startswith(_LIBRARIES)):
        return bool(value) and all(type(entry) is types.FunctionType for entry in value.values())
    return False


def _leads_to_users_code(value: object, depth: int = 8) -> bool:
    """Whether a function, or what decorators make of one, is or holds code that is not trusted."""
    if type(value) is types.FunctionType:
        if not is_trusted(value.__globals__.get("__name__")):
            return True
        parts = [content for cell in value.__closure__ or () for content in fields(cell)]
    elif isinstance(value, _WRAPPERS):
        parts = fields(value)
    else:
        return callable(value) and not isinstance(value, type) and not is_trusted(type(value).__module__)
    return depth > 0 and any(_leads_to_users_code(part, depth - 1) for part in parts if part is not value)


def _ids(values: Iterable[object]) -> list[int]:
    return list(map(id, values))


def _saved(value: object) -> _Saved:
    is_mutable = isinstance(value, dict | list | set | collections.deque | np.ndarray)
    return copy.copy(value) if is_mutable else None, fields(value)


def _put_back(value: Any, items: Any, parts: list[object]) -> None:
    if isinstance(value, np.ndarray):
        value[...] = items
    elif items is not None and (_ids(value) != _ids(items) or isinstance(value, dict)):
        if isinstance(value, dict):
            for key in value.keys() - items.keys():
                del value[key]
        else:
            value.clear()
        (value.update if isinstance(value, dict | set) else value.extend)(items)
    for name, now, before in zip(field_names(type(value)) or (), fields(value), parts, strict=True):
        if now is not before:
            delattr(value, name) if before is ABSENT else object.__setattr__(value, name, before)


class Watch:
    """The follower of one trace. What it learns goes to `reads`, even if the trace is refused."""

    def __init__(self, reads: Reads, model: object, structure: Structure, classes: Iterable[type]) -> None:
        self._reads = reads
        self._fault: NoVariantError | None = None
        self._model_opaque = structure.opaque  # Any line that names one of them is refused.
        self._opaque = dict(structure.opaque)  # So is a line of the user's that names one of these.
        self._users_names: set[Hashable] = set()
        self._codes, self._classes = set(structure.codes), dict[type, list[object]]()
        self._names: dict[tuple[int, str], dict[str, object]] = {}
        self._roots: set[tuple[int, Hashable]] = set()
        self._kept: list[tuple[object, Structure, list[tuple[object, _Saved]]]] = []
        self._seen: set[tuple[int, int | None, bool]] = set()
        self._is_aside = False
        self._keep(model, structure)
        self._add_classes({*structure.classes, *classes})

    @signals.contextmanager
    def following(self, function: object) -> Iterator[None]:
        self._add_root(function, None)
        before = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)
        if self._fault:  # The traced code has caught it.
            raise self._fault

    @signals.contextmanager
    def undoing(self) -> Iterator[None]:
        """Takes back what the block has changed and a replay could not, and then refuses it."""
        try:
            yield
        finally:
            changed = [(root, saved) for root, structure, saved in self._kept if not structure.find(root)]
            for _, saved in changed:
                for value, before in saved:
                    _put_back(value, *before)
            self._kept.clear()
            for (_, name), namespace in self._names.items():
                self._reads.add_name(namespace, name)
            for kind in self._classes:
                self._reads.add_class(kind)
        if changed:
            raise NoVariantError(f"it changes a {type(changed[-1][0]).__name__}, or something inside one")
        for kind, members in self._classes.items():
            if not is_trusted(kind.__module__) and _ids(members) != _ids(vars(kind).values()):
                raise NoVariantError(f"it changes the class {kind.__name__}")

    def _keep(self, root: object, structure: Structure) -> None:
        objects = structure.objects(structure.find(root) or [root] * len(structure.names))
        self._kept.append((root, structure, [(value, _saved(value)) for value in objects]))

    def _add_root(self, value: object, name: Hashable, may_change: bool = False) -> None:
        if (id(value), name) in self._roots:
            return
        self._roots.add((id(value), name))
        if is_constant(value):
            return self._add_classes([value] if isinstance(value, type) else [])
        structure = Structure(value, name)
        self._codes |= structure.codes
        self._opaque |= structure.opaque
        if structure.tensor_places:  # Watching it would keep them alive.
            self._opaque[value.__code__ if type(value) is types.FunctionType else name] = type(value)
            self._opaque |= {structure.names[place]: type(value) for place in structure.tensor_places}
            return
        if len(structure.names) > 1 or structure.content_places:  # Or its name's check is all that it needs.
            self._reads.add_structure(value, structure)
        if may_change:
            self._keep(value, structure)
        self._add_classes(structure.classes)

    def _add_classes(self, kinds: Iterable[type]) -> None:
        for kind in [base for derived in kinds for base in derived.__mro__]:
            if kind not in self._classes and not is_in_c(kind):
                self._classes[kind] = list(vars(kind).values())
                is_users = not is_trusted(kind.__module__)
                for name, member in list(vars(kind).items()):
                    is_data = not name.startswith(("__", "_abc_")) and (is_users or name in self._users_names)
                    if is_data or _leads_to_users_code(member) or _is_registry(member):
                        self._add_member(kind, name)

    def _add_member(self, kind: type, name: str) -> None:
        member = vars(kind)[name]
        if is_trusted(kind.__module__) and hasattr(member, "__get__") and not _leads_to_users_code(member):
            return  # A trusted method, of which the check of its class is enough.
        is_wrapper = type(member) in (property, staticmethod, classmethod)
        for part in fields(member) if is_wrapper else [member]:
            self._add_root(part, name, not _is_registry(part))

    def _on_call(self, frame: types.FrameType, event: str, _: object) -> "TraceFunction | None":
        if self._is_aside:
            return None
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        is_for_user = getattr(frame.f_back, "f_trace", None) == self._on_users_line
        is_report = package in _REPORTERS and not is_for_user
        if is_report or module.startswith(_ASIDE) or code.co_name == "__del__":
            self._is_aside, frame.f_trace_lines = True, False
            return self._on_aside
        is_helper = package in sys.stdlib_module_names
        if is_trusted(module) or (is_helper and not is_for_user):
            return None if module.startswith(_COMPILER) or is_helper else self._on_trusted_line
        if code not in self._codes:
            self._refuse(frame, "is reached in a way that cannot be watched")
        self._codes.update(inner for inner in code.co_consts if isinstance(inner, types.CodeType))
        self._users_names.add(code)
        return self._on_users_line

    def _on_aside(self, frame: types.FrameType, event: str, _: object) -> "TraceFunction":
        self._is_aside = event != "return"
        return self._on_aside

    def _fresh_line(self, frame: types.FrameType, event: str, is_users: bool) -> Line | None:
        if event != "line" or (key := (id(frame.f_code), frame.f_lineno, is_users)) in self._seen:
            return None
        self._seen.add(key)
        return line_of(frame.f_code, frame.f_lineno)

    def _on_trusted_line(self, frame: types.FrameType, event: str, _: object) -> "TraceFunction":
        if line := self._fresh_line(frame, event, False):
            is_model_code = frame.f_globals["__name__"].startswith(_LIBRARIES)
            for path in line.paths:
                module, name, value = self._follow(frame, path)
                if is_model_code and module.startswith(_HOST_RANDOM):
                    self._refuse(frame, f"draws from {module}")
                is_code = isinstance(value, type) or _leads_to_users_code(value)
                if is_code or (is_model_code and _is_registry(value)):
                    self._add_root(value, name, callable(value))
            for name in line.names & self._model_opaque.keys():
                self._refuse_opaque(frame, name)
        return self._on_trusted_line

    def _on_users_line(self, frame: types.FrameType, event: str, _: object) -> "TraceFunction":
        if line := self._fresh_line(frame, event, True):
            if line.outside_effect:
                self._refuse(frame, line.outside_effect)
            self._users_names |= line.names
            for path in line.paths:
                _, name, value = self._follow(frame, path)
                if isinstance(value, type | types.ModuleType) and line.assigned & vars(value).keys():
                    self._refuse(frame, f"assigns to an attribute of {name}")
                self._add_root(value, name, True)
            for kind in list(self._classes):
                if line.assigned & vars(kind).keys() and line.names & {"type", "__class__"}:
                    self._refuse(frame, f"assigns to an attribute of {kind.__name__}")
                for name in line.names & vars(kind).keys():
                    self._add_member(kind, name)
            unnamed = self._model_opaque.keys() if line.names & _REFLECTION else set()
            for opaque in unnamed | (self._users_names & self._opaque.keys()):
                self._refuse_opaque(frame, opaque)
        return self._on_users_line

    def _follow(self, frame: types.FrameType, path: tuple[str, ...]) -> tuple[str, str, object]:
        """Follows a path through modules, noting each name. Returns the last module, name and value."""
        namespace, value = frame.f_globals, None
        for name in path:
            self._names[id(namespace), name] = namespace
            module = str(namespace.get("__name__"))
            value = namespace[name] if name in namespace else getattr(value or builtins, name, ABSENT)
            if not isinstance(value, types.ModuleType):
                break
            namespace = vars(value)
        return module, name, value

    def _refuse_opaque(self, frame: types.FrameType, name: Hashable) -> None:
        kind = self._opaque[name]
        what = f"`{name}`" if isinstance(name, str) else "what a function holds"
        self._refuse(frame, f"uses {what}, a {kind.__name__} that may give something else at each call")

    def _refuse(self, frame: types.FrameType, what: str) -> NoReturn:
        self._fault = NoVariantError(f"{frame.f_code.co_qualname} {what}")
        raise self._fault
