"""A plan: all that is needed to run one call, as immutable data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from .layout import Layout
from .ports import PortOffer
from .templates.shader import Shader


class Window(NamedTuple):
    """The bytes of a tensor's buffer that one binding covers."""

    tensor: int  # It counts through the inputs, the outputs, the buffers of ports and the intermediates.
    start: int
    size: int


class Launch(NamedTuple):
    """One pass. It is made of tuples, so that a trace can make it again for other numbers."""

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
    ports: Mapping[str, PortOffer]  # The keys are the tensors' names.


@dataclass(frozen=True)
class Verdict:
    """Why one variant won or lost."""

    variant: str
    outcome: str  # "chosen", "outranked", "demoted" or "rejected"
    reason: str
