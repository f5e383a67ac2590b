"""Files on this machine. None is held open between reads.

A mapped file is checked for changes before and after its rows are copied. Over 64 at a time are checked only as often
as 2% of the time allows. A file that is overwritten and given back its size and time passes these checks.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

import pyarrow as pa

from plait.errors import DataError
from plait.io.cancel import check_cancelled
from plait.io.file import KIB, File, FileChanged

T = TypeVar("T")

_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0)
MAX_MAPS = 30_000  # Linux allows a process about 65,000
SMALLEST_MAP = 32 * KIB  # less is quicker to copy
_MUCH_TO_MAP = 8192 * KIB
_MAP_FAILED = ctypes.c_void_p(-1).value
_live_maps: set[weakref.ref[_CalledWhenFreed]] = set()
_noted: ContextVar[set[LocalFile]] = ContextVar("noted")


class _CalledWhenFreed(functools.partial[object]):
    """Its `__del__` is not written in Python, where a Ctrl-C could land and would be ignored."""

    __del__ = functools.partial.__call__


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.PyDLL(None)  # the calls are too short to be worth releasing the GIL
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


def mapped(path: str | os.PathLike[str], offset: int, length: int) -> pa.Buffer:
    """Maps part of a file, so that its pages leave memory with the buffer. What cannot be mapped is copied."""
    with open(path, "rb", buffering=0) as file:
        return _map(file.fileno(), offset, min(length, os.fstat(file.fileno()).st_size - offset))


@contextmanager
def noting_maps() -> Iterator[set[LocalFile]]:
    """Gathers the files that this thread maps meanwhile."""
    token = _noted.set(set())
    try:
        yield _noted.get()
    finally:
        _noted.reset(token)


def _map(descriptor: int, offset: int, length: int) -> pa.Buffer:
    """It calls libc, since Python's mmap keeps a descriptor open, and Arrow's maps whole files."""
    if os.name == "posix" and length >= SMALLEST_MAP and len(_live_maps) < MAX_MAPS:
        lead = offset % mmap.ALLOCATIONGRANULARITY
        address = _libc().mmap(None, lead + length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, offset - lead)
        if address != _MAP_FAILED:
            owner = _CalledWhenFreed(_libc().munmap, address, lead + length)
            _live_maps.add(weakref.ref(owner, _live_maps.discard))
            return pa.foreign_buffer(address + lead, length, owner)
    return pa.py_buffer(_read(descriptor, offset, length))


def _read(descriptor: int, offset: int, length: int) -> bytes:
    os.lseek(descriptor, offset, os.SEEK_SET)
    parts = []
    while length > 0 and (part := os.read(descriptor, min(length, 2**30))):
        parts.append(part)
        length -= len(part)
    return b"".join(parts)


class LocalFile(File):
    mappable = True

    def __init__(self, name: str, status: os.stat_result) -> None:
        self.name, self.url, self.size = name, os.path.abspath(name), status.st_size
        self._modified, self._process = status.st_mtime_ns, os.getpid()
        self._listed = self._seen = status.st_ctime_ns, status.st_ino
        self.stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"

    def read(self, offset: int, length: int) -> bytes:
        return self._use(_read, offset, length)

    def map(self, offset: int, length: int) -> pa.Buffer:
        _noted.get(set()).add(self)
        return self._use(_map, offset, length)

    def check_mapping(self) -> None:
        """Raises unless what was mapped of it is still what was listed. A deleted file keeps its bytes."""
        with suppress(OSError):
            self._check(os.stat(self.url))
        if self.was_replaced():
            raise FileChanged(self.name)

    def version(self) -> str:
        return f"{self.size} {self._modified} {self._listed[0]}"  # some mounts number their files anew each time

    def hint(self, offset: int, length: int) -> bool:
        with suppress(AttributeError, DataError):  # not every system has it, and the read reports a file's faults
            self._use(lambda fd, start, size: os.posix_fadvise(fd, start, size, os.POSIX_FADV_WILLNEED), offset, length)
            return True
        return False

    def touched(self) -> int:
        return 0 if self._seen[0] == self._listed[0] else self._seen[0]

    def was_replaced(self) -> bool:
        # Some mounts renumber their files, and a worker on another machine may have a copy of its own.
        return bool(self.touched()) and self._seen[1] != self._listed[1] and os.getpid() == self._process

    def open(self) -> Any:
        def by_name(*_: int) -> Any:
            file = pa.OSFile(self.url)
            self._check(os.stat(self.url))  # another file may have taken the name since `_use` opened it
            return file

        return self._use(by_name, 0, 0)

    def _use(self, action: Callable[[int, int, int], T], offset: int, length: int) -> T:
        """Calls `action` on a descriptor. Python's files make twice the system calls, and each gives up the GIL."""
        check_cancelled()
        try:
            descriptor = os.open(self.url, _READING)
            try:
                result = action(descriptor, offset, min(length, self.size - offset))
                status = os.fstat(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise DataError(f"{self.name} cannot be read: {error.strerror or error}.") from error
        self._check(status)
        return result

    def _check(self, status: os.stat_result) -> None:
        if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
            raise FileChanged(self.name)
        self._seen = status.st_ctime_ns, status.st_ino


class MappedFile(File):
    """A file of the cache, mapped whole, so that it stays readable if it is evicted."""

    mappable = True

    def __init__(self, path: os.PathLike[str]) -> None:
        self.name = self.url = self.stamp = os.fspath(path)
        self._data = mapped(path, 0, sys.maxsize)
        self.size, self._inode = self._data.size, os.stat(path).st_ino

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedFile, (self.url,)

    def read(self, offset: int, length: int) -> bytes:
        """From the file while that is there, since what is read of a map stays in this process's memory."""
        if self.size > _MUCH_TO_MAP:
            with suppress(OSError), open(self.url, "rb", buffering=0) as file:
                if os.fstat(file.fileno()).st_ino == self._inode:
                    return _read(file.fileno(), offset, length)
        return bytes(self.map(offset, length))

    def map(self, offset: int, length: int) -> pa.Buffer:
        return self._data[offset : offset + length]
