"""Finds and renders the WGSL templates of one manifest."""

import functools
from pathlib import Path
from typing import Any

from jinja2 import FileSystemLoader, StrictUndefined, TemplateNotFound, TemplateSyntaxError, meta, nodes

from ..errors import ManifestError
from .expression import EVALUATION_FAULTS, ExpressionError, Scope
from .sandbox import Sandbox

# A wheel holds specs/ and wgsl/ inside the package, and a checkout beside it.
_PACKAGE = Path(__file__).resolve().parents[1]
DATA_ROOT = _PACKAGE if (_PACKAGE / "wgsl").is_dir() else _PACKAGE.parent
_MAX_RENDERED = 512


@functools.lru_cache(maxsize=256)
def _survey(source: str) -> tuple[frozenset[str], tuple[str | None, ...]]:
    """The names that a template's text mentions, and the templates that it pulls in."""
    tree = Sandbox().parse(source)
    names = frozenset(name.name for name in tree.find_all(nodes.Name) if name.ctx == "load")
    return names, tuple(meta.find_referenced_templates(tree))


class Templates:
    """Templates are sought in `folder`, then in wgsl/."""

    def __init__(self, folder: Path) -> None:
        self._loader = FileSystemLoader([folder, DATA_ROOT / "wgsl"], encoding="utf-8-sig")
        self._sandbox = Sandbox(self._loader)
        self._names: dict[str, tuple[str, ...]] = {}
        self._rendered: dict[tuple[str, str], str] = {}

    def names_read(self, template: str) -> tuple[str, ...]:
        """Every name that the template, or one that it pulls in, may read."""
        if template not in self._names:
            names: set[str] = set()
            files = [template]
            for file in files:
                mentioned, referenced = self._read(file)
                names |= mentioned
                for other in referenced:
                    if other is None:
                        raise ManifestError(f"{file}: an include or import must spell out its file name")
                    if other not in files:
                        files.append(other)
            self._names[template] = tuple(sorted(names))
        return self._names[template]

    def _read(self, file: str) -> tuple[frozenset[str], tuple[str | None, ...]]:
        try:
            return _survey(self._loader.get_source(self._sandbox, file)[0])
        except TemplateNotFound:
            raise ManifestError(f"no template {file!r} beside the manifest or in wgsl/") from None
        except TemplateSyntaxError as fault:
            raise ManifestError(f"{file}, line {fault.lineno}: {fault.message}") from None
        except (OSError, ValueError, RecursionError) as fault:
            raise ManifestError(f"{file} cannot be read: {fault}") from None

    def render(self, template: str, scope: Scope) -> str:
        """Rendering is the dear part of planning, so it is skipped when all that it reads is unchanged."""
        values = {name: _value(scope, name) for name in self.names_read(template) if name in scope}
        key = (template, repr([value for value in values.values() if not callable(value)]))
        source = self._rendered.get(key)
        if source is None or any(isinstance(value, Scope) for value in values.values()):
            try:
                source = self._sandbox.get_template(template).render(values)
            except EVALUATION_FAULTS as fault:
                raise ManifestError(f"{template}: {fault}") from None
            if len(self._rendered) >= _MAX_RENDERED:
                self._rendered.clear()
            self._rendered[key] = source
        return source


def _value(scope: Scope, name: str) -> Any:
    """A name that has no value here is an error only if the template goes on to use it."""
    try:
        return scope[name]
    except ExpressionError as fault:
        return StrictUndefined(str(fault))
