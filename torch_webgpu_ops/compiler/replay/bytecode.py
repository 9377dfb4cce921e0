"""The names that each line of a function reads."""

import dis
import functools
import itertools
import types
from collections import defaultdict
from dataclasses import dataclass, field

_GLOBALS, _ATTRIBUTES = ("LOAD_GLOBAL", "LOAD_NAME"), ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_OUTSIDE = {
    "STORE_GLOBAL": "assigns to the global {}",
    "DELETE_GLOBAL": "deletes the global {}",
    "IMPORT_NAME": "imports {}",
}


@dataclass
class Line:
    paths: list[tuple[str, ...]] = field(default_factory=list)  # A global, and the attributes that follow it.
    names: set[str] = field(default_factory=set)  # Attributes, and strings that `getattr` may be given.
    assigned: set[str] = field(default_factory=set)  # The attributes that it assigns or deletes.
    outside_effect: str | None = None


@functools.lru_cache(maxsize=4096)
def _lines(code: types.CodeType, _: int) -> dict[int | None, Line]:
    lines: dict[int | None, Line] = defaultdict(Line)
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        line = lines[step.positions and step.positions.lineno]
        if step.opname in _GLOBALS:
            following = itertools.takewhile(lambda later: later.opname in _ATTRIBUTES, steps[index + 1 :])
            line.paths.append((step.argval, *(later.argval for later in following)))
        if step.opname in (*_GLOBALS, *_ATTRIBUTES, "LOAD_CONST") and isinstance(step.argval, str):
            line.names.add(step.argval)
        elif step.opname in ("STORE_ATTR", "DELETE_ATTR"):
            line.assigned.add(step.argval)
        elif step.opname in _OUTSIDE:
            line.outside_effect = _OUTSIDE[step.opname].format(step.argval)
    return lines


def line_of(code: types.CodeType, number: int | None) -> Line:
    return _lines(code, id(code))[number]  # Code objects of different lines may be equal.
