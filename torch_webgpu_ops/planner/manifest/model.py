"""The one model that both manifest dialects load into."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..templates.expression import Expression
from ..templates.rendering import DATA_ROOT, Templates

BUILTIN_FOLDER = DATA_ROOT / "specs"
Derive = Mapping[str, Expression]


class Capability(enum.StrEnum):
    """What a manifest promises of all its shaders, and the runtime then makes use of."""

    CUTTING = enum.auto()  # Workgroups learn their place only from `unfold`, so they can be cut or shared.
    WHOLE_BUFFERS = enum.auto()  # None asks for a buffer's length, so one bind group serves any size.
    HALVES_IN_WORDS = enum.auto()  # They reach float16 only by accessors, which need no `shader-f16`.


@dataclass(frozen=True)
class Port:
    """Kernels reach its tensor only through `load_x` or `store_x`. The expressions see a variant's names."""

    loads: Expression | None = None  # How many elements the variant reads through it, with repeats.
    team: Expression | None = None  # The threads that call `prepare_x` together, or 0 if none do.
    pairs: Expression | None = None  # Whether the variant takes its columns in the order of `paired`.


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str  # A type variable or a dtype.
    rank: Expression | None = None
    shape: Expression | None = None  # An output without one is laid out by the caller.
    optional: bool = False
    strided: bool = False  # Its kernels honour `strides` and `offsets`; other tensors arrive dense.
    variadic: bool = False  # It stands for all remaining tensors, which are numbered from 0.
    port: Port | None = None
    grouped_axis: int | None = None  # Each entry along it may serve several of the first input's in a row.
    widens: bool = False  # It may also be float32, whatever its type variable is.


@dataclass(frozen=True)
class Attribute:
    default: object
    required: bool
    values: tuple[object, ...] | None


@dataclass(frozen=True)
class Field:
    name: str
    type: str
    value: Expression


@dataclass(frozen=True)
class UniformBinding:
    name: str
    struct_name: str
    fields: tuple[Field, ...]


@dataclass(frozen=True)
class TableBinding:
    """Words that a shader looks up. As a constant of the shader, some GPUs would read one lane at a time."""

    name: str
    content: Expression  # It gives bytes, or nothing if this call needs no table.


@dataclass(frozen=True)
class StorageBinding:
    name: str
    tensor: str
    writable: bool
    element_type: Expression | None = None
    lanes: Expression | None = None
    length: Expression | None = None
    atomic: Expression | None = None


PassBinding = UniformBinding | TableBinding | StorageBinding


@dataclass(frozen=True)
class Grid:
    """Either the three axes, or a count of workgroups to fold into two."""

    axes: tuple[Expression, ...]
    folded: bool


@dataclass(frozen=True)
class Pass:
    name: str
    shader: str
    derive: Derive
    bindings: tuple[PassBinding, ...]
    dispatch: Grid
    repeat: Expression | None = None  # How often it runs. Its expressions then see `round`, from 0.
    cost: Expression | None = None
    shares: tuple[Expression, ...] = ()  # A workgroup's threads and bytes, if it may share a dispatch.


@dataclass(frozen=True)
class Requirements:
    features: tuple[str, ...]
    limits: Mapping[str, int]
    matrix_configs: tuple[Mapping[str, str | int], ...]


@dataclass(frozen=True)
class Variant:
    id: str
    priority: float
    requires: Requirements
    when: tuple[Expression, ...]
    demote_when: tuple[Expression, ...]
    derive: Derive
    intermediates: tuple[Tensor, ...]
    passes: tuple[Pass, ...]


@dataclass(frozen=True, eq=False)
class Manifest:
    path: Path
    op: str  # The stem of the file that has its variants.
    domain: str
    name: str
    packed: bool  # Narrow types keep torch's bytes, rather than take a word each.
    capabilities: frozenset[Capability]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    attributes: Mapping[str, Attribute]
    types: Mapping[str, tuple[str, ...]]
    tunables: Mapping[str, Any]
    derive: Derive
    decisions: Derive  # What a lowering asks before it lays the tensors out.
    fuses_as: str | None  # The elementwise operation that the op equals, which fusion may take instead.
    variants: tuple[Variant, ...]  # The highest priority comes first.
    templates: Templates
    choices: Mapping[str, list[object]]  # The values of some tunables that are worth a try, default first.
    digest: str  # The hash of its content and its templates.

    @property
    def full_name(self) -> str:
        return f"{self.domain}.{self.name}"

    @property
    def is_builtin(self) -> bool:
        """Whether our tests have vouched for it. Others are metered and tried out, but can do no less."""
        return self.path.parent == BUILTIN_FOLDER

    @property
    def least_itemsize(self) -> int:
        return 1 if self.packed else 4
