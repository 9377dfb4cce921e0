"""The `_foreach_` ops: another op on each entry of some lists, all in one program."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....errors import NoVariantError
from ...table import ON_LISTS, aten, overloads

_NAMES = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min clone copy cos cosh div erf erfc exp expm1
    floor frac lerp lgamma log log10 log1p log2 max maximum minimum mul neg norm pow reciprocal round rsqrt
    sigmoid sign sin sinh sqrt sub tan tanh trunc zero
"""
_SINGLE_NAMES = {"maximum": "clamp_min", "minimum": "clamp_max"}  # These take numbers too.


def entries(*args: object) -> list[tuple[Any, ...]]:
    """Returns the arguments of each call: one entry of each list, and the other arguments as they are."""
    lengths = {len(arg) for arg in args if isinstance(arg, list)}
    if len(lengths) != 1 or 0 in lengths:
        raise NoVariantError("the lists are empty, or differ in length")
    return [tuple(arg[at] if isinstance(arg, list) else arg for arg in args) for at in range(*lengths)]


def _each(single: Callable[..., Tensor], *args: object, **kwargs: object) -> list[Tensor]:
    return [single(*entry, **kwargs) for entry in entries(*args)]


def _single(name: str, suffix: str) -> Callable[..., Tensor]:
    if name == "norm":
        return lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype)
    owner = Tensor if suffix else torch
    function = getattr(owner, _SINGLE_NAMES.get(name, name) + suffix)
    if name.startswith("addc"):
        return lambda x, first, second, value=1: function(x, first, second, value=value)
    return function


for _name in _NAMES.split():
    for _suffix in ["_"] if _name in ("copy", "zero") else ["", "_"]:
        if _packet := getattr(aten, f"_foreach_{_name}{_suffix}", None):
            for _op in overloads(_packet):
                if not (_name.startswith("addc") and _op is _packet.Tensor):  # Its numbers lie in one tensor.
                    ON_LISTS[_op] = functools.partial(_each, _single(_name, _suffix))
