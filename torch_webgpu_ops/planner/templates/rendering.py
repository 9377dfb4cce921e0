"""Finds and renders the WGSL templates of one manifest."""

import functools
import traceback
from dataclasses import dataclass
from pathlib import Path

from jinja2 import FunctionLoader, StrictUndefined, TemplateNotFound, TemplateSyntaxError, meta, nodes
from jinja2.loaders import split_template_path

from ...cache import Cache
from ...errors import ManifestError
from ...symbolic.numbers import holds_symbolic
from .expression import EVALUATION_FAULTS, ExpressionError, Scope
from .limits import check_file
from .sandbox import Sandbox, check_syntax

# A wheel holds specs/ and wgsl/ inside the package, and a checkout beside it.
_PACKAGE = Path(__file__).resolve().parents[2]
DATA_ROOT = _PACKAGE if (_PACKAGE / "wgsl").is_dir() else _PACKAGE.parent
TEMPLATE_NAMES = frozenset({"env", "source", "range", "dict", "namespace", "self"})
_MAX_RENDERED = 512
_MAY_NOT_READ = nodes.Test | nodes.Filter | nodes.For | nodes.Macro | nodes.CallBlock | nodes.And | nodes.Or


@dataclass(frozen=True)
class _Survey:
    read: frozenset[str]
    needed: frozenset[str]  # The names that it reads whichever way its conditions go.
    defined: frozenset[str]
    pulled_in: tuple[str | None, ...]


def _always_read(node: nodes.Node) -> set[str]:
    if isinstance(node, nodes.Name):
        return {node.name}
    if isinstance(node, nodes.If | nodes.CondExpr):
        return _always_read(node.test)
    if isinstance(node, _MAY_NOT_READ):
        return set()
    return set().union(*map(_always_read, node.iter_child_nodes()))


@functools.lru_cache(maxsize=256)
def _survey(source: str) -> _Survey:
    tree = Sandbox().parse(source)
    check_syntax(tree)
    defined, pulls = set[str](), list[nodes.Node]()
    for node in tree.find_all(nodes.Node):  # One walk does it all, since a process's first op waits for this.
        if isinstance(node, nodes.Macro) or (isinstance(node, nodes.Name) and node.ctx != "load"):
            defined.add(node.name)
        elif isinstance(node, nodes.FromImport):
            defined.update(name if isinstance(name, str) else name[1] for name in node.names)
        elif isinstance(node, nodes.Import):
            defined.add(node.target)
        if isinstance(node, nodes.Extends | nodes.FromImport | nodes.Import | nodes.Include):
            pulls.append(node)
    return _Survey(
        read=frozenset(meta.find_undeclared_variables(tree)),
        needed=frozenset(_always_read(tree)),
        defined=frozenset(defined),
        pulled_in=tuple(meta.find_referenced_templates(nodes.Template(pulls))),
    )


class Templates:
    """Templates are sought in `folder`, then in wgsl/, then among those that specs/ does not use."""

    def __init__(self, folder: Path) -> None:
        self._folders = [folder, DATA_ROOT / "wgsl", DATA_ROOT / "wgsl" / "reference"]
        self.sources: dict[str, str] = {}  # They stay as they were at load, whatever happens to the files.
        self._sandbox = Sandbox(FunctionLoader(lambda name: (self.sources[name], name, None)))
        self._surveys: dict[str, list[_Survey]] = {}
        self._names: dict[str, tuple[str, ...]] = {}
        self._rendered = Cache[str](_MAX_RENDERED)

    def load(self, template: str) -> frozenset[str]:
        """Reads a template and all that it pulls in. Returns the names that it needs and does not define."""
        if template not in self._surveys:
            files, surveys = [template], []
            for file in files:
                surveys.append(self._read(file))
                for other in surveys[-1].pulled_in:
                    if other is None:
                        raise ManifestError(f"{file}: an include or import must spell out its file name")
                    if other not in files:
                        files.append(other)
            self._surveys[template] = surveys
            self._names[template] = tuple(sorted({name for survey in surveys for name in survey.read}))
        surveys = self._surveys[template]
        return surveys[0].needed.difference(TEMPLATE_NAMES, *(survey.defined for survey in surveys))

    def _read(self, file: str) -> _Survey:
        try:
            paths = [folder.joinpath(*split_template_path(file)) for folder in self._folders]
            path = next(filter(Path.is_file, paths), None)
            if path is None:
                raise TemplateNotFound(file)
            check_file(path)
            if file not in self.sources:
                self.sources[file] = path.read_text(encoding="utf-8-sig")
            return _survey(self.sources[file])
        except TemplateNotFound:
            raise ManifestError(f"no template {file!r} beside the manifest or in wgsl/") from None
        except TemplateSyntaxError as fault:
            raise ManifestError(f"{file}, line {fault.lineno}: {fault.message}") from None
        except (OSError, ValueError, RecursionError) as fault:
            raise ManifestError(f"{file} cannot be read: {fault}") from None

    def render(self, template: str, scope: Scope) -> str:
        """Rendering is the dear part of planning, so it is skipped when all that it reads is unchanged."""
        values = {name: _value(scope, name) for name in self._names[template] if name in scope}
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
