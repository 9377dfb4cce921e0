"""The functions that manifests and templates may call. Shapes are lists, so that `+` joins them."""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, TypeVar

from ...symbolic.numbers import Symbolic, sure_factor, traced, usual
from ..layout import DTYPES, dense_strides

N = TypeVar("N", int, float)
Shape = list[int]
_LONGEST_TRANSFORM = 1 << 14


def whole(value: Any) -> int:
    """The integer that `value` stands for."""
    if isinstance(value, Symbolic) and type(value.value) is not int:
        return traced(whole)(value)
    if not isinstance(value, int) and hasattr(value, "__index__"):
        return value  # A symbolic number, or a size of torch.compile's, stays one.
    if not isinstance(value, int | float) or value != int(value):
        raise ValueError(f"{value!r} is not a whole number")
    return int(value)


def power(base: float, exponent: float) -> float:
    if abs(exponent) > 128:
        raise ValueError(f"the exponent {exponent} is past the limit of 128")
    return base**exponent


def broadcast_shape(a: Sequence[int], b: Sequence[int]) -> Shape:
    pairs = list(zip_longest(reversed(a), reversed(b), fillvalue=1))
    if any(x != y and 1 not in (x, y) for x, y in pairs):
        raise ValueError(f"{list(a)} and {list(b)} do not broadcast")
    return [y if x == 1 else x for x, y in reversed(pairs)]


def _broadcastable(a: Shape, b: Shape) -> bool:
    return len(a) <= len(b) and all(x in (1, y) for x, y in zip(reversed(a), reversed(b), strict=False))


def _matmul_shape(a: Shape, b: Shape) -> Shape:
    if not a or not b or a[-1] != b[-min(2, len(b))]:
        raise ValueError(f"{a} and {b} do not multiply")
    return broadcast_shape(a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else [])


def _move_axis(shape: Shape, source: int, destination: int) -> Shape:
    moved = list(shape)
    size = moved.pop(source)
    moved.insert(destination % len(shape), size)
    return moved


def _broadcast_strides(shape: Shape, strides: Shape, target: Shape) -> Shape:
    steps = [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]
    return [0] * (len(target) - len(shape)) + steps


def collapse(shape: Shape, strides: list[Shape]) -> dict[str, Any]:
    """Merges the axes that every operand steps through evenly. At least one axis remains."""
    sizes: Shape = []
    steps: list[Shape] = []
    for axis, size in enumerate(shape):
        step = [operand[axis] for operand in strides]
        if size == 1:
            continue
        if sizes and steps[-1] == [stride * size for stride in step]:
            sizes[-1] *= size
            steps[-1] = step
        else:
            sizes.append(size)
            steps.append(step)
    merged = [[step[operand] for step in steps] or [0] for operand in range(len(strides))]
    return {"shape": sizes or [1], "strides": merged}


gcd = traced(math.gcd)


def least(*values: N | list[N]) -> N:
    """Works as `min` does, but leaves no guard on symbolic numbers."""
    return _extreme(min, values)


def largest(*values: N | list[N]) -> N:
    return _extreme(max, values)


def _extreme(choose: Callable[..., N], values: Sequence[N | list[N]]) -> N:
    if len(values) == 1 and isinstance(values[0], list) and len(values[0]) == 1:
        return values[0][0]
    return traced(choose)(*values)


def _log2ceil(value: float) -> int:
    return (math.ceil(value) - 1).bit_length() if value > 1 else 0


@traced
def float_bits(value: object) -> int:
    """The bits of the nearest float32."""
    if not isinstance(value, int | float):
        raise ValueError(f"{value!r} is not a number")
    try:
        return int.from_bytes(struct.pack("<f", value), "little")
    except OverflowError:
        return float_bits(math.copysign(math.inf, value))


@functools.cache
def _code_book(kind: str) -> bytes:
    """Returns the gguf package's table for a type of block: a grid of bytes, or a word for each level."""
    from gguf import quants  # Most programs never need it, and it is slow to import.

    blocks = getattr(quants, kind)
    if hasattr(blocks, "kvalues"):
        return struct.pack(f"<{len(blocks.kvalues)}I", *(level % 256 for level in blocks.kvalues))
    blocks.init_grid()
    return bytes(blocks.grid.astype("u1"))


def _length(value: object) -> int:
    """Specializes the length of a transform."""
    if not 0 < (length := int(whole(value))) <= _LONGEST_TRANSFORM:
        raise ValueError(f"{length} is not a length from 1 to {_LONGEST_TRANSFORM}")
    return length


def _radices(value: object) -> list[int]:
    """Returns factors of the length: as many eights as there are, then a four, and then primes."""
    rest, found = _length(value), []
    for radix in (8, 4, *range(2, rest + 1)):
        while rest % radix == 0:
            found.append(radix)
            rest //= radix
    return found


@functools.lru_cache(maxsize=64)
def _unit_roots(count: int) -> bytes:
    """Returns exp(-2 pi i k / count) for each k, as pairs of float32. Those on an axis are exact."""
    angles = [-math.tau * k / count for k in range(count)]
    parts = (round(part(angle), 14) for angle in angles for part in (math.cos, math.sin))
    return struct.pack(f"<{2 * count}f", *parts)


FUNCTIONS: dict[str, Callable[..., object]] = {
    "dim": lambda shape, axis: shape[whole(axis) % len(shape)],
    "numel": lambda shape: math.prod(map(whole, shape)),
    "prefix": lambda shape, count: shape[: whole(count)],
    "suffix": lambda shape, count: shape[whole(count) :],
    "sameShape": lambda a, b: list(a) == list(b),
    "broadcastShape": broadcast_shape,
    "broadcastable": _broadcastable,
    "matmulShape": _matmul_shape,
    "moveAxis": _move_axis,
    "denseStrides": lambda shape: list(dense_strides([whole(size) for size in shape])),
    "broadcastStrides": _broadcast_strides,
    "collapse": collapse,
    "gcd": lambda values: gcd(*values),
    "alignment": lambda values: gcd(*map(sure_factor, values)),
    "usual": usual,
    "ceilDiv": lambda a, b: whole(-(-a // b)),
    "pow2ceil": traced(lambda value: 1 << _log2ceil(value)),
    "log2ceil": traced(_log2ceil),
    "has": lambda container, key: key in container,
    "itemBytes": lambda dtype: DTYPES[dtype].itemsize,
    "codeBook": _code_book,
    "radices": _radices,
    "unitRoots": lambda count: _unit_roots(_length(count)),
    "floatBits": float_bits,
    "words64": lambda value: [whole(value) % 2**32, whole(value) // 2**32 % 2**32],
    "min": least,
    "max": largest,
    "floor": math.floor,
    "ceil": math.ceil,
    "pow": power,
}
