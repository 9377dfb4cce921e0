"""The guard that torch asks for the device's type, also from C++ in which an exception aborts the process.

Two exceptions could come up there. One is on its way out of a backward hook, and no call may return while
it is set: the guard takes it, to be raised after the pass. The other is a signal's, which is
postponed from the lookup of `type_` until its call.
"""

import ctypes
import functools
import operator
import threading
from collections.abc import Iterator
from itertools import compress, repeat, starmap
from typing import Any

from .. import torch_private
from ..signals import postponing

_state = (ctypes.c_void_p * 3)()  # An exception's type, value and traceback.
_NO_EXCEPTION = bytes(_state)
_taken: dict[bytes, int] = {}  # Each such state, with its thread.


def _giving(value: Any, *effects: Iterator[Any]) -> Iterator[Any]:
    """Its `next` runs no Python, which could not start with an exception set, and would look for signals."""
    return compress(repeat(value), zip(*effects, strict=True))


_threads = iter(threading.get_ident, None)
_places = [ctypes.byref(_state, index * ctypes.sizeof(ctypes.c_void_p)) for index in range(3)]
_calls = _giving(torch_private.outside_device_type, map(postponing.discard, _threads))
_lookups = _giving(
    _calls.__next__,
    starmap(ctypes.pythonapi.PyErr_Fetch, repeat(_places)),
    map(operator.setitem, repeat(_taken), iter(memoryview(_state).tobytes, None), _threads),
    map(postponing.add, _threads),
)


class Guard(torch_private.DeviceGuard):  # type: ignore[misc,name-defined]
    type_ = property(functools.partial(next, _lookups))


def raise_taken() -> None:
    """Raises the exception that the guard has taken in this thread, if there is one."""
    for state, thread in _taken.copy().items():
        if state != _NO_EXCEPTION and thread == threading.get_ident():
            del _taken[state]
            ctypes.pythonapi.PyErr_Restore(*map(ctypes.c_void_p, memoryview(state).cast("P")))
