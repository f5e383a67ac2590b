"""Files on this machine. None is held open between reads."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from plait.errors import DataError
from plait.formats.base import KIB, Changed, Contents

MAX_MAPS = 20_000  # Linux allows a process about 65,000


class _Map:
    def __init__(self, buffer: pa.Buffer) -> None:
        self.buffer = buffer


_maps: weakref.WeakSet[_Map] = weakref.WeakSet()


def mapped(path: str, offset: int = 0, length: int | None = None) -> pa.Buffer:
    """Bytes of a file in a map of their own, so that their pages leave memory when they do."""
    if len(_maps) >= MAX_MAPS or (length is not None and length < 32 * KIB):
        with pa.OSFile(path) as file:
            file.seek(offset)
            return file.read_buffer(length)
    with pa.memory_map(path) as file:
        file.seek(offset)
        owner = _Map(file.read_buffer(length))
    _maps.add(owner)
    return pa.foreign_buffer(owner.buffer.address, owner.buffer.size, owner)


class File(Contents):
    """One version of a stored file: reading it fails once it has changed."""

    url: str  # the same from any working directory
    stamp: str  # changes whenever the content may have
    remote = False

    def scanning(self) -> File:
        """This file for the length of one scan, which reads its head and tail several times."""
        return self


class LocalFile(File):
    mappable = True

    def __init__(self, name: str, status: os.stat_result) -> None:
        self.name, self.url, self.size = name, os.path.abspath(name), status.st_size
        self._modified = status.st_mtime_ns
        self.stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"

    def read(self, offset: int, length: int) -> bytes:
        with self._unchanged(), open(self.url, "rb") as file:
            file.seek(offset)
            return file.read(max(0, min(length, self.size - offset)))

    def map(self, offset: int, length: int) -> pa.Buffer:
        with self._unchanged():
            return mapped(self.url, offset, length)

    def open(self, wanted: Sequence[tuple[int, int]] = ()) -> Any:
        with self._unchanged():
            return pa.OSFile(self.url)

    @contextmanager
    def _unchanged(self) -> Iterator[None]:
        try:
            try:
                yield
            finally:
                status = os.stat(self.url)
                if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
                    raise Changed(self.name)
        except OSError as error:
            raise DataError(f"{self.name} cannot be read: {error.strerror or error}.") from error
