"""Holds signals back while torch asks the guard, because pybind11 runs their Python handlers just then.

Every handler is wrapped underneath the `signal` module, which goes on showing the program's own.
"""

import importlib
import threading
from _thread import interrupt_main, start_new_thread
from collections.abc import Callable
from typing import Any

from .guard import asking

_core: Any = importlib.import_module("_signal")
_install, _installed = _core.signal, _core.getsignal


class _Held:
    def __init__(self, handler: Callable[[int, Any], Any]) -> None:
        self.handler = handler

    def __call__(self, number: Any, frame: Any) -> None:
        if threading.get_ident() in asking:  # Sent again from this thread, it would be handled at once.
            start_new_thread(interrupt_main, (number,))
        else:
            self.handler(number, frame)


def _own(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Held) else handler


def _install_held(number: int, handler: Any) -> Any:
    return _own(_install(number, _Held(handler) if callable(handler) else handler))


def hold_signals() -> None:
    """Only the main thread can, and only it runs handlers."""
    if _core.signal is _install and threading.current_thread() is threading.main_thread():
        _core.signal, _core.getsignal = _install_held, lambda number: _own(_installed(number))
        for number in _core.valid_signals():
            if callable(handler := _installed(number)):
                _install_held(number, handler)
