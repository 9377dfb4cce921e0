"""Manifest expressions, and the nested scopes whose names they read."""

import functools
from collections.abc import Mapping
from typing import Any

from jinja2 import TemplateError, Undefined, nodes
from jinja2.parser import Parser

from ...errors import ManifestError
from .evaluation import evaluate
from .limits import MAX_EXPRESSION_LENGTH, charge
from .sandbox import SANDBOX, check_syntax, named_templates

_BAD_OPERAND = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
EVALUATION_FAULTS = (TemplateError, RecursionError, SyntaxError, *_BAD_OPERAND)


class ExpressionError(ManifestError):
    """An expression has no value for these tensors."""


class Expression:
    """One Jinja expression, which is called with the scope of its names."""

    def __init__(self, source: str) -> None:
        self.source = source
        if len(source) > MAX_EXPRESSION_LENGTH:
            raise ValueError(f"it is longer than the limit of {MAX_EXPRESSION_LENGTH:,} characters")
        parser = Parser(SANDBOX, source, state="variable")
        self._tree = parser.parse_expression()
        if not parser.stream.eos:
            parser.fail(f"unexpected {parser.stream.current.value!r} after the expression")
        parts = check_syntax(self._tree)
        self.names = frozenset(part.name for part in parts if isinstance(part, nodes.Name))
        self.entries = frozenset(
            (part.node.name, part.attr)
            for part in parts
            if isinstance(part, nodes.Getattr) and isinstance(part.node, nodes.Name)
        )
        self.templates = named_templates(parts)
        self._cost = 5 + len(parts)

    def __call__(self, scope: "Scope") -> Any:
        try:
            charge(self._cost)
            result = evaluate(self._tree, scope)
            if isinstance(result, Undefined):
                result._fail_with_undefined_error()
            return result
        except EVALUATION_FAULTS as fault:
            raise ExpressionError(f"`{self.source}`: {fault}") from None

    def describe(self, scope: "Scope", depth: int = 3) -> str:
        """The source, with the values that it reads."""
        groups = {group for group, _ in self.entries}
        reads = [*(self.names - groups), *(f"{group}.{key}" for group, key in self.entries)]
        values = []
        for read in sorted(reads):
            try:
                value = parse(read)(scope)
            except ExpressionError:
                continue
            if callable(value) or isinstance(value, dict):
                continue
            definition = scope.definition(read)
            if isinstance(value, bool) and definition and depth:
                values.append(f"{read} = {definition.describe(scope, depth - 1)}")
            else:
                values.append(f"{read} = {value!r}")
        return f"`{self.source}`" + (f" ({', '.join(values)})" if values else "")


parse = functools.lru_cache(maxsize=4096)(Expression)


class Scope:
    """One level of names. Derived names are evaluated on first use, once."""

    def __init__(
        self, derive: Mapping[str, Expression], outer: "Scope | None", values: dict[str, Any] | None = None
    ) -> None:
        self._derive = derive
        self._outer = outer
        self._values = values or {}
        self._pending: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        if name in self._values:
            return self._values[name]
        if name == "constants":
            return self
        # A name met inside its own definition means the outer one that it shadows.
        if name not in self._derive or name in self._pending:
            if self._outer is None:
                raise KeyError(name)
            return self._outer[name]
        self._pending.add(name)
        try:
            value = self._values[name] = self._derive[name](self)
        finally:
            self._pending.discard(name)
        return value

    def __contains__(self, name: str) -> bool:
        is_local = name in self._values or name in self._derive
        return is_local or (self._outer is not None and name in self._outer)

    def __repr__(self) -> str:
        return "scope"

    def definition(self, name: str) -> Expression | None:
        return self._derive.get(name)
