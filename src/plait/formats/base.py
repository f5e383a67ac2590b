"""What a format is, what it is given to read, and what a scan of a file finds."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from plait.errors import DataError
from plait.formats.inference import InferredType

Ints = npt.NDArray[np.int64]

KIB, MIB = 2**10, 2**20
HEAD_BYTES = 64 * KIB  # what detection sees of a file
TAIL_BYTES = 64 * KIB  # holds most footers, and the whole of a small file


class Format(ABC):
    """A kind of file. Subclass it, set `name`, write `read`, and pass it to `register_format`."""

    name: str  # what `format=` calls it
    suffixes: tuple[str, ...] = ()  # with the dot
    magic: tuple[bytes, ...] = ()  # how its files begin, if they have a signature

    @abstractmethod
    def read(self, file: BinaryIO) -> Iterable[pa.RecordBatch | pa.Table]:
        """The rows of a seekable, decompressed file: the same every time, in pieces that fit in memory."""


class Contents(ABC):
    """A file's bytes, wherever they lie."""

    name: str
    size: int
    chunk_bytes = 256 * KIB  # for reading from end to end: small enough to stay in the processor's cache
    watcher: Callable[[int], None] | None = None  # is told how far `chunks` has come
    mappable = False  # `map` copies nothing

    @abstractmethod
    def read(self, offset: int, length: int) -> bytes:
        """These bytes; fewer only at the end of the file."""

    def open(self, wanted: Iterable[tuple[int, int]] = ()) -> Any:
        """A seekable file for pyarrow. `wanted` are (offset, length) ranges that are sure to be read."""
        spans: list[list[int]] = []
        for offset, length in sorted(wanted):
            if spans and offset - spans[-1][1] < 8 * KIB:  # cheaper to read through than to ask twice
                spans[-1][1] = max(spans[-1][1], offset + length)
            else:
                spans.append([offset, offset + length])
        fetched = self.read_many([(start, end - start) for start, end in spans])
        return _Stream(self, [(span[0], data) for span, data in zip(spans, fetched, strict=True)])

    def open_buffered(self) -> BinaryIO:
        return io.BufferedReader(_Stream(self, []), MIB)

    def map(self, offset: int, length: int) -> pa.Buffer:
        return pa.py_buffer(self.read(offset, length))

    def read_many(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        return [self.read(*each) for each in ranges]

    def head(self) -> bytes:
        return self.read(0, HEAD_BYTES)

    def chunks(self) -> Generator[bytes, None, None]:
        """All the bytes. The head comes alone, since it may be all that the caller wants."""
        yield self.head()
        for offset in range(HEAD_BYTES, self.size, self.chunk_bytes):
            if self.watcher:
                self.watcher(offset)
            yield self.read(offset, self.chunk_bytes)

    def tail(self) -> bytes:
        return self.read(max(0, self.size - TAIL_BYTES), TAIL_BYTES)

    def sampled_digest(self, footer: bytes) -> str:
        """A hash of the size, the footer, the tail and evenly spread samples. Part of the state format."""
        count = min(8, self.size // (256 * KIB))
        samples = self.read_many([(self.size * i // count, 4 * KIB) for i in range(count)])
        return xxhash.xxh3_64_hexdigest(b"".join([b"%d;" % self.size, footer, self.tail(), *samples]))


class _Stream(io.RawIOBase):
    def __init__(self, file: Contents, fetched: list[tuple[int, bytes]]) -> None:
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


class ScanOptions(msgspec.Struct, frozen=True):
    """How to scan."""

    format: str | None = None
    skip: bool = False  # list bad records, where otherwise the first one raises
    max_line_bytes: int = 256 * MIB
    max_depth: int = 128


class Unit(NamedTuple):
    """The least of a file that can be decoded alone: a row group, a record batch, a run of lines."""

    rows: int
    offset: int  # where it starts, in the format's own terms
    length: int  # bytes
    line: int = 0  # text: its first line, 1-based
    records: int = 0  # text: rows, plus blank and bad records
    checksum: int = 0  # text: of its bytes


class Flaw(msgspec.Struct, array_like=True):
    """A bad record."""

    offset: int  # of the run of records that it lies in
    record: int  # within that run
    row: int  # good rows before it in the file
    line: int
    cause: str

    def error(self, file: str) -> DataError:
        return DataError(f'{file}, line {self.line}: {self.cause}. Fix it, or pass on_error="skip".')


class FileLayout(msgspec.Struct, omit_defaults=True):
    """What a scan finds: plain data that follows from the file's content alone."""

    digest: str
    units: bytes  # little-endian int64 [units, fields of Unit]; each has rows
    schema: bytes | None = None  # from a format that declares its types,
    shape: InferredType | None = None  # or from one whose types are inferred
    flaws: list[Flaw] = []
    details: dict[str, Any] = {}  # the format's own

    @staticmethod
    def pack(units: Iterable[Unit]) -> bytes:
        return np.array([unit for unit in units if unit.rows], "<i8").tobytes()

    def table(self) -> Ints:
        return np.frombuffer(self.units, "<i8").reshape(-1, len(Unit._fields))


class Changed(DataError):
    """A file's bytes are not those that were scanned."""

    def __init__(self, file: str) -> None:
        super().__init__(
            f"{file} has changed since it was scanned. Restore it, or call read() again to take it as it is "
            "now (with a new catalog, if you passed one)."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return DataError, self.args


class FileFormat(ABC):
    """Scans a file into units, and decodes one. Each built-in format is one; a `Format` gets one."""

    name: str
    suffixes: tuple[str, ...] = ()
    magic: tuple[bytes, ...] = ()

    @abstractmethod
    def scan(self, file: Contents, rules: ScanOptions) -> FileLayout: ...

    @abstractmethod
    def decode(self, file: Contents, layout: FileLayout, unit: Unit, schema: pa.Schema) -> Iterable[pa.RecordBatch]:
        """A unit's rows, a giant one's in slices, with at least the file's share of `schema`."""

    def is_zero_copy(self, layout: FileLayout) -> bool:
        """Whether decoding only points at the file's bytes."""
        return False

    def lines(self, file: Contents, layout: FileLayout, unit: Unit) -> list[int] | None:
        """The line on which each of a unit's rows starts."""
        return None


def is_giant(rows: Any, length: Any) -> Any:
    """Whether a unit, or each of an array, may be cut into several blocks. Part of the state format."""
    return (rows > 32_768) | (length > 64 * MIB)
