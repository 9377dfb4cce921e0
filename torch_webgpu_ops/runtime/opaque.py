"""Hides kernels from torch.compile, which would take them for more of the model after a graph break."""

import functools
from collections.abc import Callable
from typing import TypeVar

from ..torch_private import hide_from_dynamo

F = TypeVar("F", bound=Callable[..., object])


def opaque(function: F) -> F:
    hide_from_dynamo(function)
    return function


class OpaqueWhenCalled:
    """A kernel that is hidden at its first call, since importing us is to leave the compiler alone."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._function, self._args = function, args

    @functools.cached_property
    def __call__(self) -> Callable[..., object]:
        """As a property, this runs before the first call, and in a frame with no tensor to trace."""
        return functools.partial(opaque(self._function), *self._args)
