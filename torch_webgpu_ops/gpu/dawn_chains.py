"""Two of Dawn's structs that wgpudawn does not declare: its cache of compiled shaders, and strict math.

Their layout is private to one build of Dawn. With any other, shaders are compiled anew and as Dawn likes.
"""

import contextlib
import ctypes
import hashlib
import os
import threading
from ctypes import CFUNCTYPE, c_size_t, c_uint32, c_void_p
from pathlib import Path

from .disk import write_whole

KNOWN_BUILD = "v20261009.190412"
STRICT_MATH = 0x5002E  # The feature that allows the struct.
_MOST_BYTES = 256 << 20  # If the cache is larger, a new process drops what was used longest ago.
_Load = CFUNCTYPE(c_size_t, c_size_t, c_void_p, c_size_t, c_void_p, c_void_p, c_void_p)
_Store = CFUNCTYPE(None, c_size_t, c_void_p, c_size_t, c_void_p, c_void_p, c_void_p)


class _Chain(ctypes.Structure):
    _fields_ = (("next", c_void_p), ("kind", c_uint32))


class _CompilationOptions(ctypes.Structure):
    _fields_ = (("chain", _Chain), ("strict_math", c_uint32))


class _CacheDescriptor(ctypes.Structure):
    _fields_ = (
        ("chain", _Chain),
        ("isolation_key", c_void_p * 2),
        ("load_chain", c_void_p),
        ("load", _Load),
        ("load_data", c_void_p * 2),
        ("store_chain", c_void_p),
        ("store", _Store),
        ("store_data", c_void_p * 2),
    )


STRICT_OPTIONS = _CompilationOptions(_Chain(None, 0x50019), True)


class ShaderCache:
    """Each entry is a file with a checksum, because a driver may crash on a damaged one."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._offered = folder, threading.local()
        chain = _Chain(None, 0x50007)
        self.descriptor = _CacheDescriptor(chain, load=_Load(self._load), store=_Store(self._store))
        with contextlib.suppress(OSError):
            self._trim()

    def _trim(self) -> None:
        total = 0
        for entry in sorted(os.scandir(self._folder), key=lambda entry: -entry.stat().st_mtime):
            if (total := total + entry.stat().st_size) > _MOST_BYTES:
                os.unlink(entry)

    def _path(self, key: int, size: int) -> Path:
        return self._folder / hashlib.sha256(ctypes.string_at(key, size)).hexdigest()

    def _read(self, path: Path) -> bytes:
        """Returns the entry, or no bytes if it is missing or damaged."""
        try:
            content = path.read_bytes()
        except OSError:
            return b""
        with contextlib.suppress(OSError):
            os.utime(path)
        return content[32:] if content[:32] == hashlib.sha256(content[32:]).digest() else b""

    def _load(self, key_size: int, key: int, capacity: int, target: int | None, *_: object) -> int:
        """Dawn asks for the size first, with no target, and crashes if the entry then has another."""
        if not target:
            self._offered.value = self._read(self._path(key, key_size))
        value: bytes = self._offered.value
        if target and capacity >= len(value):
            ctypes.memmove(target, value, len(value))
        return len(value)

    def _store(self, key_size: int, key: int, size: int, source: int, *_: object) -> None:
        value = ctypes.string_at(source, size)
        with contextlib.suppress(OSError):  # Without space, or the right to write, it only compiles again.
            write_whole(self._path(key, key_size), hashlib.sha256(value).digest() + value)
