"""Evaluates the tree of a Jinja expression, through the sandbox and with its charges.

Jinja would compile it to Python, which takes longer than all the evaluations of a process. Its code would
also look up every name first, and a derived name in an untaken branch must not be evaluated.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from jinja2 import Undefined, nodes

from .limits import charged
from .sandbox import SANDBOX

_CONTEXT = SANDBOX.from_string(nodes.Template([])).new_context()
_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": lambda left, right: charged(left + right),
    "-": operator.sub,
    "//": operator.floordiv,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "lteq": operator.le,
    "gt": operator.gt,
    "gteq": operator.ge,
    "in": lambda item, items: item in items,
    "notin": lambda item, items: item not in items,
}


def evaluate(node: nodes.Node | None, scope: object) -> Any:
    """Returns the value of the node, or None for a part that was left out."""
    return node and _RULES[type(node)](node, scope)


def _each(items: Iterable[nodes.Node | None], scope: object) -> list[Any]:
    return [evaluate(item, scope) for item in items]


def _binary(node: nodes.BinExpr, scope: object) -> object:
    left, right = evaluate(node.left, scope), evaluate(node.right, scope)
    if node.operator in SANDBOX.intercepted_binops:
        return SANDBOX.call_binop(_CONTEXT, node.operator, left, right)
    return _OPERATORS[node.operator](left, right)


def _compare(node: nodes.Compare, scope: object) -> object:
    left = evaluate(node.expr, scope)
    for link in node.ops:
        right = evaluate(link.expr, scope)
        if not _OPERATORS[link.op](left, right):
            return False
        left = right
    return True


def _choose(node: nodes.CondExpr, scope: object) -> object:
    branch = node.expr1 if evaluate(node.test, scope) else node.expr2
    return evaluate(branch, scope) if branch else Undefined("the condition is false, and there is no else")


def _item(node: nodes.Getitem, scope: object) -> object:
    whole, key = evaluate(node.node, scope), evaluate(node.arg, scope)
    return whole[key] if isinstance(node.arg, nodes.Slice) else SANDBOX.getitem(whole, key)


def _call(node: nodes.Call | nodes.Filter | nodes.Test, scope: object) -> object:
    subject, args = evaluate(node.node, scope), _each(node.args, scope)
    kwargs = {str(keyword.key): evaluate(keyword.value, scope) for keyword in node.kwargs}
    args += evaluate(node.dyn_args, scope) if node.dyn_args else ()
    kwargs = dict(**kwargs, **evaluate(node.dyn_kwargs, scope)) if node.dyn_kwargs else kwargs
    if isinstance(node, nodes.Call):
        return charged(SANDBOX.call(_CONTEXT, subject, *args, **kwargs))
    apply = SANDBOX.call_filter if isinstance(node, nodes.Filter) else SANDBOX.call_test
    return charged(apply(node.name, subject, args, kwargs, _CONTEXT))


_RULES: dict[type, Callable[[Any, Any], object]] = {
    nodes.Const: lambda node, scope: node.value,
    nodes.Name: lambda node, scope: SANDBOX.getitem(scope, node.name),
    nodes.Getattr: lambda node, scope: SANDBOX.getattr(evaluate(node.node, scope), node.attr),
    nodes.Getitem: _item,
    nodes.Slice: lambda node, scope: slice(*_each((node.start, node.stop, node.step), scope)),
    nodes.List: lambda node, scope: charged(_each(node.items, scope)),
    nodes.Tuple: lambda node, scope: charged(tuple(_each(node.items, scope))),
    nodes.Dict: lambda node, scope: charged(dict(_each(node.items, scope))),
    nodes.Pair: lambda node, scope: _each((node.key, node.value), scope),
    nodes.Concat: lambda node, scope: charged("".join(map(str, _each(node.nodes, scope)))),
    nodes.And: lambda node, scope: evaluate(node.left, scope) and evaluate(node.right, scope),
    nodes.Or: lambda node, scope: evaluate(node.left, scope) or evaluate(node.right, scope),
    nodes.Not: lambda node, scope: not evaluate(node.node, scope),
    nodes.Neg: lambda node, scope: -evaluate(node.node, scope),
    nodes.Pos: lambda node, scope: +evaluate(node.node, scope),
    nodes.Compare: _compare,
    nodes.CondExpr: _choose,
    **dict.fromkeys(
        [nodes.Add, nodes.Sub, nodes.Mul, nodes.Div, nodes.FloorDiv, nodes.Mod, nodes.Pow], _binary
    ),
    **dict.fromkeys([nodes.Call, nodes.Filter, nodes.Test], _call),
}
