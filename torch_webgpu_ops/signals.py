"""Keeps Python's signal handlers from running where their exception would be lost, or would do lasting harm.

Every handler is wrapped underneath the `signal` module, which goes on showing the program's own. Only the
main thread runs handlers, so nothing here concerns another.
"""

import contextlib
import functools
import importlib
import inspect
import os
import sys
import threading
import traceback
from _thread import get_ident, interrupt_main, start_new_thread
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Generic, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
T = TypeVar("T")

_core: Any = importlib.import_module("_signal")
_install, _installed = _core.signal, _core.getsignal
_waiting: dict[int, "_Wrapped"] = {}  # The handlers that are held back, by the signal's number.
_is_holding = False
postponing: set[int] = set()  # Threads that must not run a handler, though they are in no Python.


class _Wrapped:
    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler
        self.dropped: list[BaseException] = []  # What it raised in a finalizer, to be raised again.

    def __call__(self, number: Any, frame: FrameType | None) -> None:
        edges = _WholeBlock.__enter__, _WholeBlock.__exit__, _Rescue.__call__
        if _is_holding:
            _waiting[number] = self
        elif get_ident() in postponing or _is_in(edges, traceback.walk_stack(frame)):
            _send_again(number)
        else:
            try:
                if self.dropped:
                    raise self.dropped.pop().with_traceback(None)
                self.handler(number, frame)
            except BaseException:
                if not isinstance(sys.unraisablehook, _Rescue):
                    sys.unraisablehook = _Rescue(sys.unraisablehook)
                raise


class _Rescue:
    """Python only prints an exception that leaves a finalizer. This has a handler's raised again."""

    def __init__(self, hook: Callable[["sys.UnraisableHookArgs"], object]) -> None:
        self._hook = hook

    def __call__(self, dropped: "sys.UnraisableHookArgs") -> None:
        for frame, _ in traceback.walk_tb(dropped.exc_traceback):
            if frame.f_code is _Wrapped.__call__.__code__:
                frame.f_locals["self"].dropped.append(dropped.exc_value)
                _send_again(frame.f_locals["number"])
                return
        self._hook(dropped)


def _send_again(number: Any) -> None:
    start_new_thread(interrupt_main, (number,))  # Sent from this thread, it would be handled at once.


def _is_in(functions: tuple[Callable[..., object], ...], frames: Iterator[tuple[FrameType, int]]) -> bool:
    codes = {function.__code__ for function in functions}
    return any(frame.f_code in codes for frame, _ in frames)


def _unwrapped(handler: object) -> object:
    return handler.handler if isinstance(handler, _Wrapped) else handler


def _install_wrapped(number: int, handler: object) -> object:
    return _unwrapped(_install(number, _Wrapped(handler) if callable(handler) else handler))


def wrap_handlers() -> None:
    """Wraps present and future handlers. Only the main thread can, so all that relies on it calls again."""
    if _core.signal is _install and threading.current_thread() is threading.main_thread():
        _core.signal, _core.getsignal = _install_wrapped, lambda number: _unwrapped(_installed(number))
        for number in _core.valid_signals():
            if callable(handler := _installed(number)):
                _install_wrapped(number, handler)


def _deliver() -> None:
    if _waiting:
        try:
            number, wrapped = _waiting.popitem()
            wrapped(number, inspect.currentframe())
        finally:
            _deliver()


def uninterrupted(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Signals that arrive during the function are handled as it ends. It must end soon by itself."""

    @functools.wraps(function)
    def holding(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        global _is_holding
        if _is_holding or get_ident() != threading.main_thread().ident:
            return function(*args, **kwargs)
        if _core.signal is _install:
            wrap_handlers()
        try:
            _is_holding = True
            return function(*args, **kwargs)
        finally:
            _is_holding = False
            if _waiting:
                _deliver()

    return holding


def _forget_after_fork() -> None:
    global _is_holding
    _is_holding = False
    _waiting.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)


def reraise_if_from_handler(fault: BaseException) -> None:
    """Raises a signal handler's exception again, which an `except Exception` would take for a fault."""
    if _is_in((_Wrapped.__call__,), traceback.walk_tb(fault.__traceback__)):
        raise fault


class _WholeBlock(Generic[Result]):
    """Signals are postponed while it enters and leaves, so a block that was begun is always ended."""

    def __init__(self, make: Callable[[], contextlib.AbstractContextManager[Result]]) -> None:
        self._make = make

    def __enter__(self) -> Result:
        wrap_handlers()
        self._manager = self._make()
        return self._manager.__enter__()

    def __exit__(self, *fault: Any) -> bool | None:
        return self._manager.__exit__(*fault)

    def __call__(self, function: Callable[Arguments, T]) -> Callable[Arguments, T]:
        @functools.wraps(function)
        def inside(*args: Arguments.args, **kwargs: Arguments.kwargs) -> T:
            with _WholeBlock(self._make):
                return function(*args, **kwargs)

        return inside


def contextmanager(
    generator: Callable[Arguments, Iterator[Result]],
) -> Callable[Arguments, _WholeBlock[Result]]:
    """Works like contextlib's, but cleans up even if Ctrl-C lands at the edge of the block."""
    manager = contextlib.contextmanager(generator)

    @functools.wraps(generator)
    def block(*args: Arguments.args, **kwargs: Arguments.kwargs) -> _WholeBlock[Result]:
        return _WholeBlock(functools.partial(manager, *args, **kwargs))

    return block
