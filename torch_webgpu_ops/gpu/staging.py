"""Moves bytes between contiguous CPU tensors and GPU buffers, through kept staging buffers.

Large transfers go in chunks, so that the CPU copies one while the bus moves another. A staging
buffer leaves its list while in use, so an interruption discards it: reusing it could abort.
"""

import ctypes
import functools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from ..errors import InvalidArgumentError
from .native import COPY_DST, COPY_SRC, MAP_READ, MAP_WRITE, Copy, Handle, Mapping, Native
from .stream import CommandStream

Reads = Sequence[tuple[Handle, int, torch.Tensor]]
CHUNK = 8 << 20
RING = 4
_DIRECT_LIMIT = 128 << 10  # Below this, a plain write and a plain copy beat staging and threads.


class _Staged(NamedTuple):
    """Bytes of a tensor, and where they pass through a staging buffer."""

    tensor: torch.Tensor
    start: int
    size: int
    staged_at: int


_Flight = tuple[Handle, Mapping, int, list[_Staged], int]


def _words(nbytes: int) -> int:
    return -(-nbytes // 4) * 4


def _bytes(tensor: torch.Tensor, start: int, size: int) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_char * size).from_address(tensor.data_ptr() + start), dtype=torch.uint8)


class Staging:
    def __init__(self, native: Native, stream: CommandStream) -> None:
        self._native, self._stream = native, stream
        self._outgoing: deque[tuple[Handle, Mapping]] = deque()
        self._incoming: list[Handle] = []
        self._unsubmitted = self.uploaded_bytes = 0

    def upload(self, tensor: torch.Tensor, buffer: Handle, first: int = 0) -> None:
        """Write whole words, from byte `first` on. The tensor is free to change once this returns."""
        nbytes = tensor.nbytes
        if nbytes and not (tensor.is_cpu and tensor.data_ptr()):  # Reading it would crash the process.
            raise InvalidArgumentError(f"a tensor on {tensor.device} has no host memory to upload")
        self.uploaded_bytes += nbytes
        if nbytes > _DIRECT_LIMIT:
            for start in range(0, nbytes, CHUNK):
                self._upload_chunk(_bytes(tensor, start, min(CHUNK, nbytes - start)), buffer, first + start)
        elif nbytes:
            self._stream.flush()  # A write would overtake work that is still queued.
            data = ctypes.string_at(tensor.data_ptr(), nbytes) + bytes(-nbytes % 4)
            self._native.write(buffer, data, first)
            self._unsubmitted += nbytes + 4096
            if self._unsubmitted > CHUNK:  # Writes pile up in host memory until a submit.
                self._unsubmitted = 0
                self._stream.submit()

    def _upload_chunk(self, chunk: torch.Tensor, buffer: Handle, start: int) -> None:
        native, size = self._native, len(chunk)
        if len(self._outgoing) < RING:
            staging = native.create_buffer(CHUNK, MAP_WRITE | COPY_SRC)
            mapping = native.request_map(staging, MAP_WRITE, CHUNK)
        else:
            staging, mapping = self._outgoing.popleft()
        self._native.wait(mapping)
        mapped = native.mapped_bytes(staging, MAP_WRITE, CHUNK)
        torch.frombuffer(mapped, dtype=torch.uint8, count=size).copy_(chunk)
        native.unmap(staging)
        self._stream.submit(Copy(staging, 0, buffer, start, _words(size)))
        self._outgoing.append((staging, native.request_map(staging, MAP_WRITE, CHUNK)))

    def download(self, reads: Reads) -> None:
        """Fill each tensor from a buffer and a first byte. Submits queued work, and waits for it."""
        self.start_download(reads)()

    def start_download(self, reads: Reads) -> Callable[[], None]:
        """What it returns finishes the download, and does not wait for work that was queued in between."""
        native, in_flight = self._native, deque[_Flight]()
        for copies, pieces in _chunks(reads):
            if len(in_flight) == RING:
                self._land(*in_flight.popleft())
            idle = self._incoming
            staging = idle.pop() if idle else native.create_buffer(CHUNK + 4, MAP_READ | COPY_DST)
            used = sum(copy[-1] for copy in copies)
            self._stream.submit(
                *(Copy(source, start, staging, at, size) for source, start, at, size in copies),
                Copy(native.counter, 0, staging, used, 4),
            )
            mapping = native.request_map(staging, MAP_READ, used + 4)
            in_flight.append((staging, mapping, used, pieces, native.sent))
        return functools.partial(self._land_all, in_flight)

    def _land_all(self, chunks: Iterable[_Flight]) -> None:
        for chunk in chunks:
            self._land(*chunk)
        self._stream.note_idle()

    def _land(self, staging: Handle, mapping: Mapping, used: int, pieces: list[_Staged], sent: int) -> None:
        self._native.wait(mapping)
        mapped = self._native.mapped_bytes(staging, MAP_READ, used + 4)
        if int.from_bytes(mapped[used:], "little") != sent % 2**32:
            raise self._native.lose("the driver dropped work, and reported it done")
        for tensor, start, size, at in pieces:
            if size > _DIRECT_LIMIT:
                piece = torch.frombuffer(mapped, dtype=torch.uint8, offset=at, count=size)
                _bytes(tensor, start, size).copy_(piece)
            else:
                ctypes.memmove(tensor.data_ptr() + start, mapped[at : at + size], size)
        self._native.unmap(staging)
        self._incoming.append(staging)

    def wait_idle(self) -> None:
        self.download([])


_Chunk = tuple[list[tuple[Handle, int, int, int]], list[_Staged]]


def _chunks(reads: Reads) -> list[_Chunk]:
    """Pack the reads into staging-sized groups of word-aligned copies."""
    chunks: list[_Chunk] = []
    used = CHUNK
    for buffer, first, tensor in reads:
        done, nbytes = 0, tensor.nbytes
        while done < nbytes:
            if used == CHUNK:
                chunks.append(([], []))
                used = 0
            skew = (first + done) % 4
            size = min(nbytes - done, CHUNK - used - skew)
            chunks[-1][0].append((buffer, first + done - skew, used, _words(skew + size)))
            chunks[-1][1].append(_Staged(tensor, done, size, used + skew))
            used += _words(skew + size)
            done += size
    return chunks or [([], [])]  # Even a read of nothing waits, and proves that the work ran.
