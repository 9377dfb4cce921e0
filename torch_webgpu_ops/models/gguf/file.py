"""Opens a GGUF file through `gguf`, whose private names are all here. Tested with 0.19."""

import functools
import itertools
import os
import struct
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGUFValueType
from numpy.typing import DTypeLike, NDArray

from .source import ModelFileError, Source

Array = NDArray[np.generic]
_LENGTH, _HEADER = struct.Struct("<Q"), struct.Struct("<4sIQQ")
_MOST_ITEMS, _MOST_ENTRIES = 1 << 22, 1 << 16  # The limits on a list, and on the tensors or the keys.


class _Reader(gguf.GGUFReader):
    """It reads a list as one array. Theirs makes two for each word, which costs seconds and much memory."""

    def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None) -> Array:
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[Array], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), int(orig_offs) + 12
        if count > _MOST_ITEMS:
            raise ValueError(f"its header has a list of {count:,} items; at most {_MOST_ITEMS:,} are read")
        if kind == GGUFValueType.STRING:
            edges = _edges_of_texts(self.data[start:].data, count)
            items = self._get(start, np.uint8, edges[-1])
        else:
            edges, items = [], self._get(start, self.gguf_scalar_to_np[kind], count)
        return 12 + items.nbytes, [np.array(edges), items], [1], [GGUFValueType.ARRAY, kind]


def _edges_of_texts(data: memoryview, count: int) -> list[int]:
    """Returns where each text's length begins, and where the last text ends."""
    end, read, size = 0, _LENGTH.unpack_from, _LENGTH.size
    try:
        return [0] + [end := end + size + read(data, end)[0] for _ in range(count)]
    except (struct.error, OverflowError):
        raise EOFError from None


def _check_header(header: bytes) -> None:
    if not header.startswith(b"GGUF"):
        raise ValueError("it does not begin with GGUF")
    if len(header) < _HEADER.size:
        raise EOFError
    _, version, *counts = _HEADER.unpack(header)
    if version and not version & 0xFFFF:
        raise ValueError("it is big-endian, and was written for machines of that byte order")
    if max(counts) > _MOST_ENTRIES:
        raise ValueError(f"its header counts {max(counts):,} entries; at most {_MOST_ENTRIES:,} are read")


def as_tensor(array: Array) -> torch.Tensor:
    """Returns a view that must only be read. It is marked writable, or torch would warn."""
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)))


def _opened(path: Path) -> _Reader:
    try:
        with path.open("rb") as stream:
            _check_header(stream.read(_HEADER.size))
        reader = _Reader(path, "r")  # A mapping that may be written must fit the host's memory.
    except OSError as fault:
        raise ModelFileError(path, fault.strerror) from None
    except EOFError:
        raise ModelFileError(path, "the file is cut short; download it again") from None
    except (ValueError, LookupError, OverflowError) as fault:
        raise ModelFileError(path, f"it is not a GGUF file that can be read: {fault}") from None
    end = reader.data_offset
    for tensor in reader.tensors:  # Each must begin where the one before it ends.
        if int(tensor.field.parts[-1][0]) != end - reader.data_offset:
            raise ModelFileError(path, f"the offset of its tensor {tensor.name} is wrong")
        end += gguf.GGUFWriter.ggml_pad(tensor.n_bytes, int(reader.alignment))
    return reader


class Stored(NamedTuple):
    """A tensor of the file, or one made of such. Its last axis counts bytes if it has blocks or bfloat16."""

    kind: gguf.GGMLQuantizationType
    data: Array

    @property
    def shape(self) -> list[int]:
        weights, nbytes = gguf.GGML_QUANT_SIZES[self.kind]
        return [*self.data.shape[:-1], self.data.shape[-1] * self.data.itemsize // nbytes * weights]

    def in_floats(self) -> "Stored":
        return Stored(gguf.GGMLQuantizationType.F32, gguf.dequantize(self.data, self.kind))


class File:
    """A model's file, or all parts of a split one. Only the first has metadata."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self._source = Source(source)
        self.path = self._source.part(1)
        self._reader = _opened(self.path)
        if self.get("split.count", 0) > 1 and self.get("split.count") != self._source.parts:
            raise self.error("it is one part of several, whose names must end like -00001-of-00002.gguf")

    @functools.cached_property
    def tensors(self) -> dict[str, Stored]:
        later = range(2, self.get("split.count", 0) + 1)
        readers = [self._reader, *(_opened(self._source.part(number)) for number in later)]
        tensors = {it.name: Stored(it.tensor_type, it.data) for reader in readers for it in reader.tensors}
        if later and len(tensors) != self.get("split.tensors.count"):
            raise self.error("its parts do not belong together; download them again")
        return tensors

    def error(self, cause: object) -> ModelFileError:
        return ModelFileError(self.path, cause)

    def get(self, key: str, default: object = None) -> Any:
        """Returns the value of a key, which is a number, a text, or a list of numbers."""
        if (field := self._reader.fields.get(key)) is None:
            return default
        return field.parts[-1].tolist() if field.types[0] == GGUFValueType.ARRAY else field.contents()

    def texts(self, key: str) -> list[bytes]:
        """Returns a list of texts, such as the vocabulary. It is empty if the file has none."""
        field = self._reader.fields.get(key)
        if field is None or field.types != [GGUFValueType.ARRAY, GGUFValueType.STRING]:
            return []
        edges, data = field.parts[-2].tolist(), field.parts[-1].tobytes()
        return [data[start + _LENGTH.size : end] for start, end in itertools.pairwise(edges)]
