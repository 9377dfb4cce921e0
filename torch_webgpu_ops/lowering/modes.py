"""Switches a dispatch mode on for one thread."""

from collections.abc import Iterator

from .. import signals
from ..torch_private import TorchDispatchMode, pop_mode, push_mode


@signals.contextmanager
def active(mode: TorchDispatchMode) -> Iterator[None]:
    """Stands in for `with mode`, which sets flags of the whole process and which Ctrl-C can leave on."""
    push_mode(mode)
    try:
        yield
    finally:
        pop_mode(None)
