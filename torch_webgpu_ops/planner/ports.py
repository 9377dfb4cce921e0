"""Ports: tensors that a kernel reads or writes through a function, so that an expression may stand in."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, TypedDict

from .layout import Layout

GROUP = 4  # The neighbours that an expression takes at a time, where it can.


class BufferView(TypedDict):
    """What templates see of a storage binding."""

    name: str
    dtype: str
    logicalDtype: str
    bits: int
    lanes: int
    value: str
    writable: bool
    atomic: bool
    inWords: bool
    isPort: bool
    reduces: bool  # Whether its port needs a call of `prepare_x`.


class PortOffer(NamedTuple):
    """What a variant does with a port."""

    loads: int  # The elements that it reads there, with repeats.
    team: int  # The threads that can reduce the whole expression before it is read, or 0.
    takes_pairs: bool  # Whether it can store two columns that lie apart at once.


class PortCode(Protocol):
    def accessor(
        self,
        port: BufferView,
        group: int,
        team: int,
        buffers: Mapping[str, BufferView],
        uniforms: Mapping[str, Any],
    ) -> str:
        """The WGSL of `load_x` or `store_x`, for the binding that `port` describes."""


class PortBuffer(NamedTuple):
    name: str
    layout: Layout
    writable: bool
    is_aligned: bool  # Whether the expression reads or writes it in whole groups.


class Filling(NamedTuple):
    """The expression in a port. Its buffers and numbers are bound in place of the tensor."""

    code: PortCode
    buffers: tuple[PortBuffer, ...]
    numbers: dict[str, object]  # Words, or nested lists of them.
    has_whole_groups: bool
    reductions: int  # Each needs a team, and a place in workgroup memory for each of its threads.
    pair_gap: int  # If it is not 0, each element needs the one that lies so far from it.
