"""A place in a JSON file, which knows its path so that every complaint can name it."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from ...errors import ManifestError, unknown
from ..templates.limits import MAX_NESTING, check_file

T = TypeVar("T")
_KINDS = {dict: "an object", list: "a list", str: "text", bool: "true or false", int: "a whole number"}


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is there twice")
    return entries


@dataclass(frozen=True)
class JsonNode:
    value: Any
    file: Path
    path: str = ""

    @classmethod
    def read(cls, file: Path) -> "JsonNode":
        try:
            check_file(file)
            root = cls(json.loads(file.read_bytes(), object_pairs_hook=_without_repeats), file)
        except RecursionError:
            raise ManifestError(f"{file}: it nests deeper than the limit of {MAX_NESTING}") from None
        except (OSError, ValueError) as fault:
            raise ManifestError(f"{file}: cannot be read as JSON: {fault}") from None
        level = [root.value]
        for _ in range(MAX_NESTING):
            nested = [value for value in level if isinstance(value, dict | list)]
            level = [item for part in nested for item in (part.values() if isinstance(part, dict) else part)]
        if level:
            root.fail(f"it nests deeper than the limit of {MAX_NESTING}")
        return root

    def fail(self, cause: str) -> NoReturn:
        raise ManifestError(f"{self.file}: {self.path or 'top level'}: {cause}")

    def expect(self, kind: type[T]) -> T:
        if kind is int and isinstance(self.value, float) and self.value.is_integer():
            return replace(self, value=int(self.value)).expect(kind)  # JSON has one kind of number.
        if not isinstance(self.value, kind):
            self.fail(f"expected {_KINDS[kind]}, found {json.dumps(self.value)[:60]}")
        return self.value

    def only(self, keys: str) -> "JsonNode":
        """Refuses keys other than these, and `description`, which is welcome anywhere."""
        known = [*keys.split(), "description"]
        for key in self.expect(dict):
            if key not in known:
                self[key].fail(unknown("key", key, known))
        return self

    def __contains__(self, key: str) -> bool:
        return key in self.expect(dict)

    def __getitem__(self, key: str) -> "JsonNode":
        if key not in self:
            self.fail(f"the key {key!r} is missing")
        return self.get(key, None)

    def get(self, key: str, default: object) -> "JsonNode":
        return JsonNode(self.expect(dict).get(key, default), self.file, f"{self.path}.{key}".lstrip("."))

    def __iter__(self) -> Iterator["JsonNode"]:
        for index, value in enumerate(self.expect(list)):
            yield JsonNode(value, self.file, f"{self.path}[{index}]")

    def items(self) -> list[tuple[str, "JsonNode"]]:
        return [(key, self[key]) for key in self.expect(dict)]

    def choice(self, kind: str, known: Collection[str]) -> str:
        if self.expect(str) not in known:
            self.fail(unknown(kind, self.value, known))
        return self.value

    def identifier(self, name: str | None = None) -> str:
        """Returns this text, or else the key `name`, if it can name something in WGSL and in Jinja."""
        name = self.expect(str) if name is None else name
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            self.fail(f"{name!r} is not a name: use letters, digits and underscores")
        return name
