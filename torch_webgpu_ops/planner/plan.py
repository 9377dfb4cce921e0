"""A plan: all that is needed to run one call, as immutable data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from .layout import Layout


class Window(NamedTuple):
    """The bytes of a tensor's buffer that one binding covers."""

    tensor: int  # It counts through the inputs, the outputs, the buffers of ports and the intermediates.
    start: int
    size: int


class Sharing(NamedTuple):
    """What a workgroup takes, of a shader that may share a dispatch with others."""

    threads: int
    memory: int


class Shader(NamedTuple):
    name: str
    source: str
    access: tuple[str, ...]  # "Uniform", "ReadOnlyStorage" or "Storage" for each binding.
    is_builtin: bool  # Any other is tried out before it joins a batch.
    takes_whole_buffers: bool = False
    can_be_cut: bool = False  # Its workgroups learn their place only from `unfold`.
    sharing: Sharing | None = None


class Launch(NamedTuple):
    """One pass. Tuples, so that a trace can make them again for other numbers."""

    shader: Shader
    windows: tuple[Window, ...]
    uniforms: tuple[bytes, ...]
    grid: tuple[int, int, int]
    cost: int = 0  # Its arithmetic operations, where those take longer than to move its tensors.


@dataclass(frozen=True, eq=False)
class Plan:
    variant: str
    input_count: int  # Those that are absent count too.
    intermediates: tuple[Layout, ...]
    launches: tuple[Launch, ...]
    loads: Mapping[str, int]  # For each input with a port, how many elements the kernels read through it.


@dataclass(frozen=True)
class Verdict:
    """Why one variant won or lost."""

    variant: str
    outcome: str  # "chosen", "outranked", "demoted" or "rejected"
    reason: str
