"""Finds and renders the WGSL templates of one manifest."""

import traceback
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

from jinja2 import BaseLoader, Environment, StrictUndefined, Template, TemplateNotFound, TemplateSyntaxError
from jinja2.loaders import split_template_path

from ...cache import Cache
from ...errors import ManifestError
from ...symbolic.numbers import holds_symbolic
from .expression import EVALUATION_FAULTS, ExpressionError, Scope
from .limits import check_file
from .sandbox import Sandbox
from .source import Source, source_of

# A wheel holds specs/ and wgsl/ inside the package, and a checkout beside it.
_PACKAGE = Path(__file__).resolve().parents[2]
DATA_ROOT = _PACKAGE if (_PACKAGE / "wgsl").is_dir() else _PACKAGE.parent
TEMPLATE_NAMES = frozenset({"env", "source", "range", "dict", "namespace", "self"})
_MAX_RENDERED = 512


class _Loader(BaseLoader):
    def __init__(self, sources: dict[str, str]) -> None:
        self._sources = sources

    def load(
        self, environment: Environment, name: str, globals: MutableMapping[str, Any] | None = None
    ) -> Template:
        if name not in self._sources:
            raise TemplateNotFound(name, f"neither the manifest nor a template spells out {name!r}")
        return Template.from_code(environment, source_of(name, self._sources[name]).code, globals or {})


class Templates:
    """Templates are sought in `folder`, then in wgsl/, then among those that specs/ does not use."""

    def __init__(self, folder: Path) -> None:
        self._folders = [folder, DATA_ROOT / "wgsl", DATA_ROOT / "wgsl" / "reference"]
        self._is_builtin = folder == DATA_ROOT / "specs"
        self.sources: dict[str, str] = {}  # They stay as they were at load, whatever happens to the files.
        self._sandbox = Sandbox(_Loader(self.sources))
        self._parts: dict[str, list[Source]] = {}
        self._names: dict[str, tuple[str, ...]] = {}
        self._slots: dict[str, tuple[str, ...]] = {}
        self._rendered = Cache[str](_MAX_RENDERED)

    def load(self, template: str) -> frozenset[str]:
        """Reads a template and all that it pulls in. Returns the names that it needs and does not define."""
        if template not in self._parts:
            files, parts = [template], []
            for file in files:
                parts.append(self._read(file))
                for other in parts[-1].pulled_in:
                    if other is None:
                        raise ManifestError(
                            f"{file}: an include or import must spell out its file name, or be one name"
                        )
                    if other not in files:
                        files.append(other)
            self._parts[template] = parts
            self._names[template] = tuple(sorted({name for part in parts for name in part.read}))
            self._slots[template] = tuple(dict.fromkeys(name for part in parts for name in part.slots))
        parts = self._parts[template]
        return parts[0].needed.difference(TEMPLATE_NAMES, *(part.defined for part in parts))

    def _read(self, file: str) -> Source:
        try:
            if file not in self.sources:
                paths = (folder.joinpath(*split_template_path(file)) for folder in self._folders)
                if (path := next(filter(Path.is_file, paths), None)) is None:
                    raise TemplateNotFound(file)
                check_file(path)
                self.sources[file] = path.read_text(encoding="utf-8-sig")
            source = source_of(file, self.sources[file])
            if not self._is_builtin:
                _ = source.code  # Compiling finds some more faults. Our own wait until a call needs them.
            return source
        except TemplateNotFound:
            raise ManifestError(f"no template {file!r} beside the manifest or in wgsl/") from None
        except TemplateSyntaxError as fault:
            raise ManifestError(f"{file}, line {fault.lineno}: {fault.message}") from None
        except (OSError, ValueError, RecursionError, SyntaxError) as fault:
            raise ManifestError(f"{file} cannot be read: {fault}") from None

    def render(self, template: str, scope: Scope) -> str:
        """Rendering is the dear part of planning, so it is skipped when all that it reads is unchanged."""
        files, values = [template], dict[str, object]()
        for file in files:
            values |= {name: _value(scope, name) for name in self._names[file] if name in scope}
            chosen = (values.get(name) for name in self._slots[file])
            files += [
                part for part in chosen if type(part) is str and part in self._names and part not in files
            ]
        # Only rendering tells which of a scope's names, or of the symbolic numbers, the text depends on.
        if holds_symbolic(values) or any(isinstance(value, Scope) for value in values.values()):
            return self._render(template, values)
        key = (template, repr([value for value in values.values() if not callable(value)]))
        return self._rendered[key] or self._rendered.put(key, self._render(template, values))

    def _render(self, template: str, values: dict[str, object]) -> str:
        try:
            return self._sandbox.get_template(template).render(values)
        except EVALUATION_FAULTS as fault:
            frames = [f for f in traceback.extract_tb(fault.__traceback__) if f.filename in self.sources]
            where = f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else template
            raise ManifestError(f"{where}: {fault}") from None


def _value(scope: Scope, name: str) -> object:
    """A name that has no value here is an error only if the template goes on to use it."""
    try:
        return scope[name]
    except ExpressionError as fault:
        return StrictUndefined(str(fault))
