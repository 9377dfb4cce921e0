"""The text of one template. It is parsed once, for the names that it reads and for its code."""

import functools
from collections.abc import Iterator
from types import CodeType

from jinja2 import meta, nodes

from .sandbox import SANDBOX, check_syntax, named_templates

_MAY_NOT_READ = nodes.Test | nodes.Filter | nodes.For | nodes.Macro | nodes.CallBlock | nodes.And | nodes.Or
_PULLS = nodes.Extends | nodes.FromImport | nodes.Import | nodes.Include


class Source:
    def __init__(self, file: str, text: str) -> None:
        self._file, self._text, tree = file, text, SANDBOX.parse(text, file, file)
        parts = check_syntax(tree)
        self.read = frozenset(_read_from_outside(tree, frozenset())).difference(SANDBOX.globals)
        self.needed = frozenset(_always_read(tree))  # It reads them whichever way its conditions go.
        self.defined = frozenset(name for part in parts for name in _names_given(part))
        pulls = [part for part in parts if isinstance(part, _PULLS) and not _is_slot(part)]
        self.pulled_in = (*meta.find_referenced_templates(nodes.Template(pulls)), *named_templates(parts))
        # The names whose values it includes.
        self.slots = tuple(part.template.name for part in parts if _is_slot(part))  # type: ignore[attr-defined]
        self._unused_tree = [tree]

    @functools.cached_property
    def code(self) -> CodeType:
        try:
            tree = self._unused_tree.pop()  # Compiling rewrites it, so it serves only one attempt.
        except IndexError:
            tree = SANDBOX.parse(self._text, self._file, self._file)
        return SANDBOX.compile(tree, self._file, self._file)


source_of = functools.lru_cache(maxsize=256)(Source)  # Most manifests include the same templates.


def _is_slot(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Include) and isinstance(node.template, nodes.Name)


def _names_given(node: nodes.Node) -> list[str]:
    """Returns the names that this very node defines."""
    if isinstance(node, nodes.Macro) or (isinstance(node, nodes.Name) and node.ctx != "load"):
        return [node.name]
    if isinstance(node, nodes.FromImport):
        return [name if isinstance(name, str) else name[1] for name in node.names]
    if isinstance(node, nodes.Assign | nodes.AssignBlock):
        return _names_given(node.target)
    if isinstance(node, nodes.Tuple):
        return [name for item in node.items for name in _names_given(item)]
    return [node.target] if isinstance(node, nodes.Import) else []


def _read_from_outside(node: nodes.Node, local: frozenset[str]) -> Iterator[str]:
    """Yields the names that it reads where it may not have defined them itself.

    Jinja's `find_undeclared_variables` compiles the whole template to learn this.
    """
    if isinstance(node, nodes.NSRef) or (isinstance(node, nodes.Name) and node.ctx == "load"):
        yield from {node.name} - local
    if isinstance(node, nodes.Block):
        local = frozenset()
    for field, value in node.iter_fields():
        visible = local
        if isinstance(node, nodes.For) and field in ("body", "test"):
            visible = local.union(_names_given(node.target))
        elif isinstance(node, nodes.Macro | nodes.CallBlock) and field == "body":
            visible = local.union(argument.name for argument in node.args)
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, nodes.Node):
                yield from _read_from_outside(child, visible)
                visible = visible.union(_names_given(child)) if isinstance(child, nodes.Stmt) else visible


def _always_read(node: nodes.Node) -> set[str]:
    if isinstance(node, nodes.Name):
        return {node.name}
    if isinstance(node, nodes.If | nodes.CondExpr):
        return _always_read(node.test)
    if isinstance(node, _MAY_NOT_READ):
        return set()
    return set().union(*map(_always_read, node.iter_child_nodes()))
