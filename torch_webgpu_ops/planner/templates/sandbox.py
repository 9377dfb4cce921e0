"""The Jinja environment of expressions and templates: it sees data, never Python, and its work is metered."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Sized
from typing import Any

from jinja2 import BaseLoader, StrictUndefined, TemplateSyntaxError, Undefined, nodes
from jinja2.environment import TemplateModule
from jinja2.filters import FILTERS
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range
from jinja2.tests import TESTS
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from ...errors import unknown
from ...symbolic.numbers import hint, specialized
from .functions import power, whole
from .limits import MAX_NESTING, charge, charged

_JINJA_OBJECTS = (LoopContext, Namespace, TemplateModule)
_METHODS = frozenset({"items", "keys", "values", "get", "index", "startswith", "endswith", "lower", "upper"})
_PLAIN_FILTERS = """
    abs count d default dictsort first float int items last length list lower map max min reject rejectattr
    reverse select selectattr sort string trim unique upper
""".split()
# Their results can be as large as the product of their arguments.
_GROWING_FILTERS = "batch center indent join replace round slice sum".split()


def _spell(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else charged(value)


def _size(value: object) -> float:
    value = specialized(value)
    return abs(value) if isinstance(value, int) else len(value) if isinstance(value, Sized) else 0


def _paid_first(function: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(function)
    def metered(*args: Any, **kwargs: object) -> object:
        args = tuple(charged(list(arg)) if hasattr(arg, "__next__") else arg for arg in args)
        first = int(hasattr(function, "jinja_pass_arg"))
        length = len(args[first]) if isinstance(args[first], Sized) else 0
        growth = math.prod(1 + _size(arg) for arg in (*args[first + 1 :], *kwargs.values()))
        charge(growth * (10 + length) / 32)
        return function(*args, **kwargs)

    return metered


def _range(*bounds: float) -> range:
    return safe_range(*map(whole, bounds))


def _format(text: object, *values: object) -> str:
    if re.search(r"%[^a-z%]*(\*|\d{4})|%\(", str(text)):
        raise ValueError("a format may have no names, and no width past 999")
    return str(text) % values


_FILTERS = {name: FILTERS[name] for name in _PLAIN_FILTERS} | {"format": _format}
_FILTERS |= {name: _paid_first(FILTERS[name]) for name in _GROWING_FILTERS}


def check_syntax(tree: nodes.Node) -> list[nodes.Node]:
    """Finds what Jinja would find only when it compiles or runs the tree. Returns all of its nodes."""
    waiting, parts = [(tree, 0)], []
    while waiting:
        node, depth = waiting.pop()
        parts.append(node)
        if depth > MAX_NESTING:
            raise TemplateSyntaxError(f"it nests deeper than the limit of {MAX_NESTING}", node.lineno or 1)
        known = _FILTERS if isinstance(node, nodes.Filter) else TESTS
        if isinstance(node, nodes.Filter | nodes.Test) and node.name not in known:
            raise TemplateSyntaxError(unknown(type(node).__name__.lower(), node.name, known), node.lineno)
        waiting += [(child, depth + 1) for child in reversed(list(node.iter_child_nodes()))]
    return parts


def named_templates(parts: Iterable[nodes.Node]) -> list[str]:
    """Lists the texts that name a template. Only those are read, and so only those can be included."""
    texts = (part.value for part in parts if isinstance(part, nodes.Const) and isinstance(part.value, str))
    return [text for text in texts if text.endswith(".wgsl.jinja")]


class _Metering(NodeTransformer):
    """Makes every block pay for its length when it runs, and every value that can grow pay for its size."""

    def _call(self, name: str, argument: nodes.Node) -> nodes.Expr:
        return nodes.Filter(argument, name, [], [], None, None, lineno=argument.lineno)

    def _value(self, node: nodes.Expr) -> nodes.Expr:
        self.generic_visit(node)
        is_target = getattr(node, "ctx", "load") != "load"
        return node if is_target else self._call("charged", node)

    def _block(self, node: Any) -> nodes.Node:
        parts = list(node.find_all(nodes.Node))
        characters = sum(len(part.data) for part in parts if isinstance(part, nodes.TemplateData))
        cost = len(parts) / 2 + characters / 8
        call = node.call if isinstance(node, nodes.CallBlock) else None
        self.generic_visit(node)
        if call is not None:  # Jinja needs the call itself there.
            node.call = call
        if isinstance(node, nodes.For):
            node.iter = self._call("charged", node.iter)
            if node.test:
                node.test = nodes.Or(self._call("charge", nodes.Const(cost, lineno=node.lineno)), node.test)
        node.body.insert(0, nodes.ExprStmt(self._call("charge", nodes.Const(5 + cost, lineno=node.lineno))))
        return node

    visit_Concat = visit_Add = visit_List = visit_Tuple = visit_Dict = visit_Call = visit_Filter = _value
    visit_For = visit_Macro = visit_CallBlock = visit_Block = visit_Template = _block


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"/", "**", "*", "%"})

    def __init__(self, loader: BaseLoader | None = None) -> None:
        super().__init__(
            loader=loader,
            undefined=StrictUndefined,
            finalize=_spell,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
            optimized=False,
            auto_reload=False,
        )
        self.globals = {name: self.globals[name] for name in ("dict", "namespace")} | {"range": _range}
        self.filters = _FILTERS | {"charged": charged, "charge": charge}
        for name in ("integer", "float"):  # They would take a symbolic number for neither.
            self.tests[name] = lambda value, test=TESTS[name]: test(hint(value))

    def compile(self, source: Any, name: Any = None, filename: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(source, str):
            source = self.parse(source, name, filename)
        tree = _Metering().visit(source).set_lineno(1).set_environment(self)
        return super().compile(tree, name, filename, *args, **kwargs)

    def getitem(self, obj: Any, argument: object) -> object:
        try:
            return obj[argument]
        except (LookupError, TypeError):
            if isinstance(argument, str) and (isinstance(obj, _JINJA_OBJECTS) or argument in _METHODS):
                return super().getattr(obj, argument)
            return self.undefined(f"there is no entry {argument!r} in {_describe(obj)}")

    def getattr(self, obj: object, attribute: str) -> object:
        return self.getitem(obj, attribute)

    def call(__self, __context: Context, __obj: Any, *args: object, **kwargs: object) -> object:
        for argument in args:
            if not hasattr(__obj, "caller"):  # A macro may test whether its argument is defined.
                if isinstance(argument, Undefined):
                    argument._fail_with_undefined_error()
                charged(argument)
        return __context.call(__obj, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> object:
        if operator == "*":
            if isinstance(left, Sized) or isinstance(right, Sized):
                charge(_size(left) * _size(right) / 8)
            return charged(left * right)
        if operator == "%":
            values = right if isinstance(right, tuple) else (right,)
            return charged(_format(left, *values)) if isinstance(left, str) else left % right
        if operator == "**":
            return charged(power(left, right))
        exact = isinstance(hint(left), int) and isinstance(hint(right), int) and left % right == 0
        return left // right if exact else left / right


def _describe(obj: object) -> str:
    return f"{{{', '.join(map(str, obj))}}}" if isinstance(obj, dict) else repr(hint(obj))[:200]


SANDBOX = Sandbox()  # It serves all that needs no loader.
