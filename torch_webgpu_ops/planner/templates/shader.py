"""A shader as a structure. Cutting and linking change its parts, and it becomes text only to be compiled."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

Access = Literal["Uniform", "ReadOnlyStorage", "Storage"]
FIRST_OF_RUN = "UNFOLD_FIRST_OF_RUN"  # The constant that `unfold` adds to a workgroup's place.
_ADDRESS_SPACES = {"Uniform": "uniform", "ReadOnlyStorage": "storage, read", "Storage": "storage, read_write"}


class Binding(NamedTuple):
    name: str
    access: Access
    type: str
    members: tuple[tuple[str, str], ...] = ()  # Names and types, if the type is a struct of its own.
    is_table: bool = False  # Its content comes as a uniform's does, but it is a buffer to the shader.

    @property
    def declared_access(self) -> Access:
        return "ReadOnlyStorage" if self.is_table else self.access


class Declaration(NamedTuple):
    name: str  # It is empty if this declares nothing, as a comment does.
    text: str  # It includes the comments and blank lines before it.


@dataclass(frozen=True, eq=False)
class Module:
    """A WGSL module. Equal ones are the same object, so caches hash it by identity."""

    extensions: frozenset[str]
    directives: frozenset[str]  # All directives but `enable`.
    bindings: tuple[Binding, ...]
    declarations: tuple[Declaration, ...]
    body: str  # The entry point, `main`.

    @property
    def names(self) -> set[str]:
        """The names that it declares, its bindings aside."""
        return {declaration.name for declaration in self.declarations}

    def wgsl(self, implied_extensions: Collection[str] = ()) -> str:
        """The text for a compiler, without the extensions that it has and refuses to be asked for."""
        head = [f"enable {name};\n" for name in sorted(self.extensions) if name not in implied_extensions]
        head += [f"{directive}\n" for directive in sorted(self.directives)]
        tail, declared = ["\n\n"], self.names  # A template may declare its bindings by hand.
        for place, binding in enumerate(self.bindings):
            name, _, type_name, members, _ = binding
            if name not in declared:
                space = _ADDRESS_SPACES[binding.declared_access]
                tail.append(f"@group(0) @binding({place}) var<{space}> {name}: {type_name};\n")
            if members and type_name not in declared:
                declared.add(type_name)
                tail += [f"struct {type_name} {{\n", *(f"  {m}: {t},\n" for m, t in members), "}\n"]
        return "".join([*head, *(declaration.text for declaration in self.declarations), self.body, *tail])


class Sharing(NamedTuple):
    """What one workgroup needs, in a shader that may share a dispatch with others."""

    threads: int
    memory: int


class Shader(NamedTuple):
    """A module, and what its manifest promises of it."""

    name: str
    module: Module
    is_builtin: bool  # Other shaders are tried out before they join a batch.
    takes_whole_buffers: bool = False
    can_be_cut: bool = False  # Its workgroups learn their place only from `unfold`.
    sharing: Sharing | None = None
