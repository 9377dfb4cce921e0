"""Bounds on what a manifest may cost, so that a faulty one is refused at once. See docs/kernels.md."""

import math
import threading
from pathlib import Path
from typing import Any, TypeVar

from ...errors import ManifestError
from ...symbolic.numbers import Symbolic

T = TypeVar("T")
MAX_FILE_BYTES = 1 << 20
MAX_NESTING = 64  # The depth of JSON, and of an expression or a template.
MAX_EXPRESSION_LENGTH = 8192
MAX_ROUNDS = 256  # How often a pass may repeat.
MAX_INTEGER_BITS = 256
_TOO_LARGE = 2**MAX_INTEGER_BITS
MAX_COST = 1_000_000  # Planning a call costs about one for each operation, list entry or eight characters.


def check_file(path: Path) -> None:
    if not path.is_file():
        raise ManifestError(f"{path}: there is no such file")
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise ManifestError(f"{path}: its {size:,} bytes are past the limit of {MAX_FILE_BYTES:,}")


class _Meter(threading.local):
    left: float = math.inf
    path = Path()


_meter = _Meter()


def start_meter(path: Path, is_trusted: bool) -> None:
    _meter.left, _meter.path = math.inf if is_trusted else MAX_COST, path


def charge(cost: float) -> None:
    _meter.left -= abs(cost)
    if not _meter.left >= 0:
        cause = f"its expressions and templates are past the limit of {MAX_COST:,} steps"
        raise ManifestError(f"{_meter.path}: {cause}")


def charged(value: T) -> T:
    """Pays for the value's size and returns it. A part that it holds twice counts twice, as in print."""
    waiting: list[Any] = [value] if _meter.left != math.inf else []
    while waiting:
        item = waiting.pop()
        if isinstance(item, str | range):
            charge(len(item) / (8 if isinstance(item, str) else 1))
        elif isinstance(item, list | tuple | dict):
            charge(len(item))
            waiting += item.items() if isinstance(item, dict) else item
        elif type(item.value if isinstance(item, Symbolic) else item) is int and abs(item) >= _TOO_LARGE:
            raise OverflowError(f"a number is past the limit of {MAX_INTEGER_BITS} bits")
    return value
