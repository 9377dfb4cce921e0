"""Reads a manifest's expressions, and checks the names in them against the level they stand on."""

import graphlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from jinja2 import TemplateSyntaxError

from ...errors import unknown
from ..templates.expression import Expression, parse
from ..templates.functions import FUNCTIONS
from .document import JsonNode
from .model import Derive

TENSOR_GROUPS = ("shapes", "ranks", "strides", "offsets", "tensorDtypes", "present")
GLOBAL_NAMES = frozenset(
    {*FUNCTIONS, *TENSOR_GROUPS, "dtypes", "attrs", "tunables", "constants", "device"}
    | {"f16Ok", "dtypeBytes", "matrixConfig", "DISPATCH_FOLD_WIDTH", "item"}
)
DECISION_NAMES = frozenset({*FUNCTIONS, "tunables", "facts", "device", "matrixConfig"})


def _source(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_source, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


@dataclass(frozen=True)
class Names:
    visible: frozenset[str]
    groups: Mapping[str, Collection[str]]  # The entries of `shapes`, `attrs` and the like.

    def expression(self, node: JsonNode, source: str | None = None) -> Expression:
        source = _source(node.value) if source is None else source
        try:
            expression = parse(source)
        except (TemplateSyntaxError, RecursionError, ValueError) as fault:
            node.fail(f"bad expression `{source[:200]}`: {fault}")
        for name in sorted(expression.names - self.visible):
            node.fail(unknown("name", name, self.visible))
        for group, key in sorted(expression.entries):
            if group in self.groups and key not in self.groups[group]:
                node.fail(unknown(f"entry of {group}:", key, self.groups[group]))
        return expression

    def optional(self, node: JsonNode, key: str) -> Expression | None:
        return self.expression(node[key]) if key in node else None

    def reference(self, node: JsonNode, key: str) -> Expression | None:
        """Reads a literal, or `$name` for a derived value or a type variable."""
        if key not in node:
            return None
        value = node[key].value
        if not (isinstance(value, str) and value.startswith("$")):
            return self.expression(node[key], json.dumps(value))
        name = node[key].identifier(value[1:])
        is_type = name not in self.visible and name in self.groups["dtypes"]
        return self.expression(node[key], f"dtypes.{name}" if is_type else name)

    def inner(self, *sections: JsonNode) -> tuple["Names", Derive]:
        """The level that these sections of derived names open, and their expressions."""
        entries = {entry.identifier(name): entry for section in sections for name, entry in section.items()}
        level = replace(self, visible=self.visible | entries.keys())
        derive = {name: level.expression(entry) for name, entry in entries.items()}
        needs = {
            name: (expression.names & entries.keys()) - ({name} & self.visible)
            for name, expression in derive.items()
        }
        try:
            graphlib.TopologicalSorter(needs).prepare()
        except graphlib.CycleError as fault:
            cycle = fault.args[1]
            entries[cycle[0]].fail(f"these names form a cycle: {' -> '.join(reversed(cycle))}")
        return level, derive
