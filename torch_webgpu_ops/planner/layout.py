"""Dtypes, and where a tensor's elements lie in its buffer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

# No WebGPU device asks for a coarser alignment of a binding's first byte.
BINDING_ALIGNMENT = 256


@dataclass(frozen=True)
class DType:
    itemsize: int
    scalar: str  # The WGSL type that holds one element on its own.
    value: str  # The WGSL type that kernels compute in.


DTYPES = {
    "float64": DType(8, "vec2<u32>", "vec2<u32>"),  # Generated kernels compute on its bits.
    "float32": DType(4, "f32", "f32"),
    "float16": DType(2, "f16", "f32"),
    "bfloat16": DType(2, "f32", "f32"),
    "float8_e4m3fn": DType(1, "f32", "f32"),
    "float8_e5m2": DType(1, "f32", "f32"),
    "int64": DType(8, "vec2<u32>", "vec2<u32>"),  # Dawn and many adapters lack `shader-int64`.
    "int32": DType(4, "i32", "i32"),
    "int16": DType(2, "i32", "i32"),
    "int8": DType(1, "i32", "i32"),
    "uint32": DType(4, "u32", "u32"),
    "uint8": DType(1, "u32", "u32"),
    "bool": DType(1, "u32", "u32"),
}
FLOAT8S = ("float8_e4m3fn", "float8_e5m2")  # Only storing a value rounds it to one of these.
_WORD_DTYPES = {"f32": "float32", "i32": "int32", "u32": "uint32"}


def stored_dtype(dtype: str, packed: bool) -> str:
    """The dtype in the buffer: unless a manifest is packed, a type that WGSL lacks takes a whole word."""
    return dtype if packed else _WORD_DTYPES.get(DTYPES[dtype].scalar, dtype)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


class Layout(NamedTuple):
    """A tensor without its data. It is a tuple, because every call hashes a few of these."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    is_bound_from_zero: bool = False

    @classmethod
    def dense(cls, dtype: str, shape: Sequence[int]) -> "Layout":
        return cls(dtype, tuple(shape), dense_strides(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """The number of elements from the first to the last."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def is_dense(self) -> bool:
        steps = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return 0 in self.shape or all(size == 1 or stride == dense for size, stride, dense in steps)

    @property
    def lead(self) -> int:
        """The number of elements between the start of the binding and the first of the tensor."""
        if self.is_bound_from_zero:
            return self.offset
        return self.offset % (BINDING_ALIGNMENT // DTYPES[self.dtype].itemsize)

    def from_zero(self, limit: int) -> "Layout":
        """Binds it from its buffer's start if that fits, so that a new offset needs no new bind group."""
        fits = (self.offset + self.span) * DTYPES[self.dtype].itemsize <= limit
        return self._replace(is_bound_from_zero=True) if fits else self
