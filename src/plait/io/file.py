"""A file's bytes, wherever they lie."""

from __future__ import annotations

import copy
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from plait.errors import DataError

KIB, MIB = 2**10, 2**20
HEAD_BYTES = 64 * KIB  # what detection sees of a file
TAIL_BYTES = 64 * KIB  # holds most footers, and the whole of a small file


class FileChanged(DataError):
    """A file's bytes are not those that were scanned."""

    def __init__(self, file: str) -> None:
        super().__init__(
            f"{file} has changed since it was scanned. Restore it, or call read() again to take it as it is "
            "now (with a new catalog, if you passed one)."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return DataError, self.args


class File(ABC):
    """One version of a file. Reading it raises `FileChanged` once the stored file is another."""

    name: str  # for people: the path as it was given
    url: str  # the same from any working directory
    stamp: str  # changes whenever the content, or that of a sidecar, may have
    size: int
    sidecars: Mapping[str, File] = {}  # under the keys that `FileFormat.sidecars` gave; only those that exist
    stated_rows: tuple[str, int] | None = None  # the name of an index that lists it, and the rows that it has there
    remote = False
    may_cache = True  # a scan may leave an unpacked copy of it in the cache
    mappable = False  # `map` copies nothing
    chunk_bytes = 256 * KIB  # for reading from end to end: small enough to stay in the processor's cache
    on_progress: Callable[[int], None] | None = None  # `chunks` calls it with each offset that it reaches
    _kept: list[tuple[int, bytes]] | None = None  # during a scan, (offset, bytes) that need not be read again
    _head: bytes | None = None

    @abstractmethod
    def read(self, offset: int, length: int) -> bytes:
        """These bytes; fewer only at the end of the file."""

    def map(self, offset: int, length: int) -> pa.Buffer:
        return pa.py_buffer(self.read(offset, length))

    def hint(self, offset: int, length: int) -> bool:
        """Asks the system to read these bytes ahead by itself. False if it cannot."""
        return False

    def open(self) -> Any:
        """A seekable file for pyarrow."""
        return FileStream(self)

    def version(self) -> str:
        """Like `stamp`, for this file alone, and the same on every machine that reaches it."""
        return self.stamp

    def touched(self) -> int:
        """0, or the time of a change that the last read saw, but that may have been to permissions or links alone."""
        return 0

    def was_replaced(self) -> bool:
        """Whether the last read found another file under the name, of the same size and modification time."""
        return False

    def head(self) -> bytes:
        head = self._head or self.read(0, HEAD_BYTES)
        if self._kept is not None:
            self._head = head
        return head

    def tail(self) -> bytes:
        return self.read(max(0, self.size - TAIL_BYTES), TAIL_BYTES)

    def chunks(self) -> Generator[bytes, None, None]:
        """All the bytes. The head comes alone, since it may be all that the caller wants."""
        yield self.head()
        for offset in range(HEAD_BYTES, self.size, self.chunk_bytes):
            if self.on_progress:
                self.on_progress(offset)
            yield self.read(offset, self.chunk_bytes)

    def for_scan(self) -> File:
        """A copy for the length of one scan, which may keep the head and tail since it reads them several times."""
        twin = copy.copy(self)
        twin._kept, twin.sidecars = [], {key: each.for_scan() for key, each in self.sidecars.items()}
        return twin

    def needs_requests(self) -> bool:
        """Whether reads wait for a network, so that it pays to make several at once."""
        return self.remote and not (self._kept and len(self._kept[0][1]) == self.size)


class BufferedRange(File):
    """Some bytes of a file, held in memory at their place in it."""

    def __init__(self, file: File, start: int, data: bytes) -> None:
        self.name, self.url, self.stamp, self.sidecars = file.name, file.url, file.stamp, file.sidecars
        self._start, self._data, self.size = start, data, start + len(data)

    def read(self, offset: int, length: int) -> bytes:
        assert offset >= self._start
        return self._data[offset - self._start : offset - self._start + length]


class FileStream(io.RawIOBase):
    """A `File` as one of Python's. `fetched` holds (offset, bytes) that were read beforehand."""

    def __init__(self, file: File, fetched: Sequence[tuple[int, bytes]] = ()) -> None:
        self._file, self._fetched, self._position = file, fetched, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        at, size = self._position, self._file.size if size < 0 else size
        held = (
            data[at - start : at - start + size]
            for start, data in self._fetched
            if start <= at <= start + len(data) - size
        )
        data = next(held, None) or self._file.read(at, size)
        self._position += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
