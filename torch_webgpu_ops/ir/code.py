"""A job as a list of instructions: all that a shader's text depends on, and none of its numbers."""

import re
from dataclasses import dataclass
from typing import Any


class Record:
    """Lets a template read the public names of a class, which it spells in camelCase."""

    def __getitem__(self, name: str) -> object:
        attribute = re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", name)
        if attribute.startswith("_") or not hasattr(self, attribute):
            raise KeyError(name)
        return getattr(self, attribute)


@dataclass(frozen=True, kw_only=True)
class Access(Record):
    buffer: str | None = None
    view: int = 0  # Its place among the job's views.
    moves: bool = False  # Whether the next lane lies elsewhere.


@dataclass(frozen=True, kw_only=True)
class Instruction(Access):
    """It computes the value `v<id>`. See `Node` for the ops."""

    id: int
    op: str
    kind: str
    of: str  # The kind of its first argument.
    args: tuple[str, ...]
    detail: Any = None
    word: int = 0  # Where a constant lies among the uniforms.
    start: "Instruction | None" = None  # What a reduction starts from.


@dataclass(frozen=True, kw_only=True)
class Write(Access):
    value: int
    scatter: tuple[int, ...]
    adds: bool
    combines: str | None = None


@dataclass(frozen=True)
class Block(Record):
    code: tuple[Instruction, ...]
    stores: tuple[Write, ...]


@dataclass(frozen=True)
class Phase(Record):
    """Reductions that pass over a row together."""

    code: tuple[Instruction, ...]
    results: tuple[Instruction, ...]
