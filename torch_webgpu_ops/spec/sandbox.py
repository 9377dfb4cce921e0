"""The Jinja environment of expressions and templates: it sees data, never Python."""

from typing import Any

from jinja2 import BaseLoader, StrictUndefined, Undefined
from jinja2.environment import TemplateModule
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from .functions import power

_JINJA_OBJECTS = (LoopContext, Namespace, TemplateModule)
_METHODS = frozenset({"items", "keys", "values", "get", "index", "startswith", "endswith", "lower", "upper"})


def _spell(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else value


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"/", "**"})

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

    def getitem(self, obj: Any, argument: Any) -> Any:
        try:
            return obj[argument]
        except (LookupError, TypeError):
            if isinstance(argument, str) and (isinstance(obj, _JINJA_OBJECTS) or argument in _METHODS):
                return super().getattr(obj, argument)
            return self.undefined(f"there is no entry {argument!r} in {_describe(obj)}")

    def getattr(self, obj: Any, attribute: str) -> Any:
        return self.getitem(obj, attribute)

    def call(__self, __context: Context, __obj: Any, *args: Any, **kwargs: Any) -> Any:
        for argument in args:
            if isinstance(argument, Undefined) and not hasattr(__obj, "caller"):  # Macros may test for it.
                argument._fail_with_undefined_error()
        return __context.call(__obj, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            return power(left, right)
        exact = isinstance(left, int) and isinstance(right, int) and left % right == 0
        return left // right if exact else left / right


def _describe(obj: Any) -> str:
    return f"{{{', '.join(map(str, obj))}}}" if isinstance(obj, dict) else repr(obj)
