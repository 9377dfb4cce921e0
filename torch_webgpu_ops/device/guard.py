"""The guard that torch asks for the device's type, also from C++ in which an exception aborts the process.

Two exceptions could come up there. One is on its way out of a backward hook, and no call may return while
it is set: the guard takes it, to be raised after the pass. The other is a signal's, which is
postponed from the lookup of `type_` until its call.

No Python may run meanwhile: it cannot start with an exception set, it looks for signals, and it cannot
promise to raise nothing. So each step is an endless C iterator, whose `next` performs the step once.
"""

import ctypes
import functools
import operator
import threading
from collections.abc import Iterator
from itertools import compress, repeat, starmap

from .. import torch_private
from ..signals import postponing

_state = (ctypes.c_void_p * 3)()  # An exception's type, value and traceback.
_state_fields = [ctypes.byref(_state, index * ctypes.sizeof(ctypes.c_void_p)) for index in range(3)]
_NO_EXCEPTION = bytes(_state)
_taken: dict[bytes, int] = {}  # Each state that the guard has taken, with its thread.


def _in_order(*steps: Iterator[object], returns: object) -> Iterator[object]:
    """Returns an iterator whose every `next` performs the steps from left to right, and gives `returns`."""
    return compress(repeat(returns), zip(*steps, strict=True))


_this_thread = iter(threading.get_ident, None)
_state_now = iter(memoryview(_state).tobytes, None)

# First torch looks up `guard.type_`. That takes any exception, postpones signals, and gives the method.
_take_exception = starmap(ctypes.pythonapi.PyErr_Fetch, repeat(_state_fields))  # Moves it into `_state`.
_keep_exception = map(operator.setitem, repeat(_taken), _state_now, _this_thread)  # _taken[state] = thread
_postpone_signals = map(postponing.add, _this_thread)
# Then torch calls the method. That allows signals again, and gives the device's type.
_allow_signals = map(postponing.discard, _this_thread)

_on_call = _in_order(_allow_signals, returns=torch_private.outside_device_type)
_on_lookup = _in_order(_take_exception, _keep_exception, _postpone_signals, returns=_on_call.__next__)


class Guard(torch_private.DeviceGuard):  # type: ignore[misc,name-defined]
    # A property passes the guard, which `next` takes for a default that it never needs.
    type_ = property(functools.partial(next, _on_lookup))


def raise_taken() -> None:
    """Raises the exception that the guard has taken in this thread, if there is one."""
    for state, thread in _taken.copy().items():
        if state != _NO_EXCEPTION and thread == threading.get_ident():
            del _taken[state]
            ctypes.pythonapi.PyErr_Restore(*map(ctypes.c_void_p, memoryview(state).cast("P")))
