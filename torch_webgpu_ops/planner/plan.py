"""A plan: all that is needed to run one call, as immutable data."""

from dataclasses import dataclass

from .layout import Layout


@dataclass(frozen=True)
class Window:
    """The bytes of a tensor's buffer that one binding covers."""

    tensor: int  # An index into `Plan.tensors`.
    writable: bool
    start: int
    size: int


@dataclass(frozen=True)
class PassPlan:
    name: str
    source: str
    bindings: tuple[Window | bytes, ...]  # Bytes are the content of a uniform.
    grid: tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class Plan:
    variant: str
    inputs: tuple[Layout | None, ...]
    outputs: tuple[Layout, ...]
    intermediates: tuple[Layout, ...]
    passes: tuple[PassPlan, ...]
    packed: bool
    is_ours: bool = True

    @property
    def tensors(self) -> tuple[Layout | None, ...]:
        return (*self.inputs, *self.outputs, *self.intermediates)


@dataclass(frozen=True)
class Verdict:
    """Why one variant won or lost."""

    variant: str
    outcome: str  # "chosen", "outranked", "demoted" or "rejected"
    reason: str
