"""Survives a C function that aborts the process, as wgpu-native's submit and poll do on a lost device.

The function runs in a greenlet. The handler of its abort switches back to the caller, and never returns.
"""

import ctypes
import functools
import signal
from collections.abc import Callable

from greenlet import getcurrent, greenlet

_ACTION_BYTES = 256  # More than any system's `struct sigaction`.


class Aborted(Exception):
    """The library is in no state to be called again."""


class _Trapped(greenlet):
    pass


class AbortTrap:
    """Entering it gives a function that calls `function`. Callers hold the GPU's lock.

    Any other abort must end the process at once, so the handler is there only inside the block.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self._function, libc = function, ctypes.PyDLL(None)
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        self._handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(self._leave)
        ours, theirs = (ctypes.create_string_buffer(_ACTION_BYTES) for _ in range(2))
        sigaction = functools.partial(libc.sigaction, int(signal.SIGABRT))
        # The system fills the structures in, so their layout does not matter.
        sigaction(None, theirs)
        libc.signal(int(signal.SIGABRT), self._handler)
        sigaction(theirs, ours)
        self._arm = functools.partial(sigaction, ours, theirs)
        self._disarm = functools.partial(sigaction, theirs, None)

    def __enter__(self) -> Callable[..., object]:
        self._arm()
        return _Trapped(self._function).switch

    def __exit__(self, *_: object) -> None:
        self._disarm()

    def _leave(self, number: int) -> None:
        if type(call := getcurrent()) is _Trapped and call.parent is not None:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(call))  # Collecting it would resume it.
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
            call.parent.throw(Aborted("the driver reported the loss"))
