"""Which Python values a replay can vouch for: constants, and objects that are nothing but their parts.

Any other value is opaque. It may hold state that Python cannot see, as a random generator or a clock does.
"""

import builtins
import collections
import enum
import functools
import logging
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch

from ...torch_private import OpOverload, OpOverloadPacket

F = TypeVar("F", bound=Callable[..., object])
ABSENT: object = type("Absent", (), {"__slots__": ()})()  # It stands for a missing key, slot or cell.
PLAIN = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, type(ABSENT)})
SEQUENCES = (list, tuple, set, frozenset, collections.deque)
# Their steps are known to read only the model, its state, and names that are then watched.
_TRUSTED = """
    torch transformers peft accelerate huggingface_hub packaging torch_webgpu_ops
    abc collections contextlib dataclasses enum functools typing weakref _weakrefset
""".split()
# The hub's `kernels` wraps transformers' layers. A user's own module may have that name too.
_TRUSTED_PREFIXES = ("namedtuple_", "kernels.layer", "kernels._internals")
# The rest of torch asks about the machine or about its generators.
_PURE_PARTS_OF_TORCH = """
    _C._fft _C._linalg _C._nn _C._special _jit_internal _tensor amp autograd compiler functional jit nn
    overrides utils
""".split()
_PURE_IN_TORCH = tuple(f"torch.{name}" for name in _PURE_PARTS_OF_TORCH)
_PURE_BUILTINS = """
    abs all any callable divmod format getattr hasattr isinstance issubclass iter len max min next pow repr
    round setattr sorted sum vars
""".split()
_PURE_FUNCTIONS = {
    *(getattr(builtins, name) for name in _PURE_BUILTINS),
    *(functools.reduce, np.arange, np.array, np.asarray),
    *(torch.get_default_dtype, torch.is_autocast_enabled, torch.is_grad_enabled),
}
_PURE_MODULES = ("math", "_operator", "operator", "itertools", "torch", "torch.nn", "torch.nn.functional")
_PURE_CLASSES = "abc builtins collections functools itertools operator torch types typing".split()
_CONSTANTS = (
    *(enum.Enum, complex, range, types.EllipsisType, types.CodeType, np.generic, np.dtype, np.ufunc),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType),
    *(types.MemberDescriptorType, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *(OpOverload, OpOverloadPacket, type(vars(collections.namedtuple("Pair", "field"))["field"])),
)
# The classes in C whose instances hold nothing but their items, their attributes, and these fields.
_FIELDS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys([object, types.SimpleNamespace, dict, collections.OrderedDict], ()),
    **dict.fromkeys([*SEQUENCES, torch.Size], ()),
    **dict.fromkeys([staticmethod, classmethod], ("__func__",)),
    collections.defaultdict: ("default_factory",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    slice: ("start", "stop", "step"),
    type(functools.cache(len)): (),
    types.CellType: ("cell_contents",),
    types.FunctionType: ("__code__", "__closure__", "__defaults__", "__kwdefaults__"),
    types.MethodType: ("__func__", "__self__"),
    weakref.ref: ("__call__",),
}
_IMMUTABLE_TYPE = 1 << 8  # A bit of a class's `__flags__`.


def by_class(function: F) -> F:
    """Caches a function whose first argument is a class."""
    return cast(F, functools.lru_cache(maxsize=4096)(function))


def is_trusted(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _TRUSTED or str(module_name).startswith(_TRUSTED_PREFIXES)


def is_in_c(kind: type) -> bool:
    is_builtin = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    return is_builtin or bool(kind.__flags__ & _IMMUTABLE_TYPE)


@by_class
def field_names(kind: type) -> tuple[str, ...] | None:
    """Names what its instances hold beside their items and `__dict__`. Returns None if they are opaque."""
    names: list[str] = []
    for base in kind.__mro__:
        if base in _FIELDS:
            names += _FIELDS[base]
        elif base is logging.Logger or (is_in_c(base) and base.__name__ != "Generic"):
            return None
        else:
            names += (name for name, slot in vars(base).items() if type(slot) is types.MemberDescriptorType)
    return tuple(names)


@by_class
def is_slot(kind: type, name: str) -> bool:
    return kind not in _FIELDS and name in (field_names(kind) or ())


def fields(value: object) -> list[object]:
    if isinstance(value, weakref.ref):
        return [value()]
    found = []
    for name in field_names(type(value)) or ():
        try:
            found.append(object.__getattribute__(value, name))
        except (AttributeError, ValueError):  # The slot or the cell is empty.
            found.append(ABSENT)
    return found


def _is_impure(function: types.FunctionType) -> bool:
    module = str(function.__globals__.get("__name__"))
    return module.startswith("torch.") and not module.startswith(_PURE_IN_TORCH)


def is_constant(value: Any, depth: int = 8) -> bool:
    """Whether it stays the same, and does the same when called, for as long as it is the same object."""
    if (kind := type(value)) in PLAIN or issubclass(kind, _CONSTANTS):
        return True
    if issubclass(kind, type):
        in_c = (base.__module__.partition(".")[0] for base in value.__mro__ if is_in_c(base))
        return issubclass(value, np.generic) or all(module in _PURE_CLASSES for module in in_c)
    if kind is types.ModuleType:
        return value.__name__ in _PURE_MODULES
    if kind is types.BuiltinFunctionType:
        is_op = value.__qualname__.startswith("_VariableFunctionsClass.")
        module = str(value.__module__)
        is_pure = module in ("math", "_operator") or module.startswith(_PURE_IN_TORCH)
        return is_op or is_pure or value in _PURE_FUNCTIONS
    if kind is types.FunctionType and is_trusted(value.__globals__.get("__name__")) and not _is_impure(value):
        # A trusted decorator may hold anything.
        captured = [part for cell in value.__closure__ or () for part in fields(cell)]
        return depth > 0 and all(part is value or is_constant(part, depth - 1) for part in captured)
    return False


def _is_plain_key(key: object) -> bool:
    return all(map(_is_plain_key, key)) if isinstance(key, tuple) else is_constant(key)


def is_transparent(value: object) -> bool:
    """Whether its items, its `__dict__` and its `fields` are all that it holds."""
    if type(value) is types.FunctionType:
        return not _is_impure(value)
    has_plain_keys = not isinstance(value, dict) or all(map(_is_plain_key, value))
    return has_plain_keys and field_names(type(value)) is not None
