"""What the ops need to know of stored rows, wherever and however they are stored."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from plait.errors import ConfigError, suggest
from plait.io.file import File
from plait.rows import Column
from plait.rows.encoded import Decoder
from plait.sources.pieces import Pieces

S = TypeVar("S", bound="Source")


class Place(NamedTuple):
    """Where a row lies."""

    file: str
    row: int  # 0-based among the file's records
    line: int | None = None  # 1-based, in files that have lines

    def __str__(self) -> str:
        return f"{self.file}, row {self.row + 1}" if self.line is None else f"{self.file}, line {self.line}"


class FileRows(NamedTuple):
    """Where some of a file's rows are in a source."""

    file: str
    in_file: range | npt.NDArray[np.int64]
    in_source: range | npt.NDArray[np.int64]


class FileInfo(NamedTuple):
    path: str
    format: str
    compression: str | None
    size: int  # bytes, as stored
    rows: int
    blocks: int
    digest: str  # of its content. It depends neither on where the file lies nor on the files that are read with it.


class SkippedRecord(NamedTuple):
    place: Place  # its row is that of the next good record
    cause: str
    advice: str  # in case the file is misread; often empty


@dataclass(frozen=True)
class Fetcher:
    """The decoder of a source that is read by reference: its records say where their rows lie."""

    fetch: Callable[[Column, pa.Schema, int], list[Column]]  # for some records, on so many threads
    row_bytes: int
    threads: int

    def nbytes(self, records: Column) -> int:
        return len(records) * self.row_bytes

    def decode(self, records: Column, schema: pa.Schema, for_python: bool) -> list[Column]:
        return self.fetch(records, schema, self.threads)


class Source(ABC):
    """Rows in a fixed order, cut into blocks that decode alone. Immutable, and safe to share over threads."""

    name: str  # for people: the path as it was given
    schema: pa.Schema
    block_rows: npt.NDArray[np.int64]  # each block's row count, all above 0
    fingerprint: str  # 16 hex digits that follow the content, whichever columns are read
    file_count: int
    skipped: int = 0  # bad records left out
    losses: Mapping[str, int] = {}  # by counter: what else was left out or added before its rows were stored
    # Each block's tokens, if the source is indexed as it is: it then knows them without reading its `input_ids`.
    block_tokens: npt.NDArray[np.int64] | None = None
    in_memory = False  # `decode` only points at rows that are in memory anyway
    remote = False  # `decode` mostly waits for a network
    by_reference = False  # a block only says where its rows lie, and each is read when it is served
    listed = False  # it is a cache of rows that went through `load_files`
    cached_bytes = 0  # of the unpacked copies that reading its blocks in any order needs
    row_bytes = 0  # on average, in the files and with all columns. A window that is a size makes it part of the order.
    hint = ""  # if a card, a log or a rule chose its files: how to get the others, for a state that was saved with them
    # The columns that only `key=value` folders give it, each with a digest of its values, which `fingerprint` lacks.
    folder_columns: Mapping[str, str] = {}
    # Digests of other columns that `fingerprint` lacks. A state or a store is held to those that it has noted.
    column_digests: Mapping[str, str] = {}
    _files: Sequence[File] = ()  # as they were listed

    def prepare_load(self, block: int) -> bool:
        """Says that a block will be wanted soon. True if loading it will then be so quick that it needs no thread."""
        return self.in_memory

    def is_mapped(self, block: int) -> bool:
        """Whether this block's rows lie in a mapped file, and so outside the memory budget."""
        return False

    @abstractmethod
    def decode(self, block: int) -> pa.RecordBatch:
        """A block's rows, with exactly the columns of `schema`. A column of objects may hold their JSON text."""

    def decoder(self, threads: int) -> Decoder | None:
        """What decodes this source's records late, after the shuffle and the rank's slice, if anything does."""
        return None

    def decodes_on_threads(self) -> bool:
        """Whether `eager` is the faster, where all of a block's rows are wanted, since it needs no GIL."""
        return False

    def eager(self) -> Source:
        """The same source without a `decoder`."""
        return self

    def file_blocks(self) -> npt.NDArray[np.int64] | None:
        """Each file's first block, and last the count of blocks; None if its blocks are not parts of files."""
        return None

    def streamed(self, window_rows: int, lanes: int) -> Source:
        """The same source for lanes that go through its files in order. It then needs no copies in the cache."""
        return self

    def load(self, block: int) -> pa.RecordBatch:
        """What is held of a block: its rows or, for a source with a `decoder`, one column of their records."""
        return self.decode(block)

    def lengths(self, block: int) -> npt.NDArray[np.int64]:
        """The tokens of each of a block's rows, in a source that has `block_tokens`."""
        raise NotImplementedError

    @abstractmethod
    def places(self, rows: Sequence[int]) -> list[Place]:
        """Where these rows of the source lie. Off the hot path: it may read the files."""

    def pieces(self, rows: npt.NDArray[np.int64], absolute: bool) -> Pieces:
        """The documents behind these rows, for `trace`. They are the rows themselves, except in a cache.

        Files are named as they were given or, for storing, by `absolute` paths.
        """
        return Pieces.at(self.places(rows.tolist()))

    def files(self) -> list[FileInfo]:
        """Those that hold its rows come in the rows' order."""
        return []

    def file_digests(self) -> list[tuple[str, str, range]]:
        """For each file that has rows: its name, the digest of its content, and the source's rows that it holds."""
        first = 0
        return [
            (file.path, file.digest, range(first, first := first + file.rows)) for file in self.files() if file.rows
        ]

    def file_rows(self) -> Iterator[FileRows]:
        """The inverse of `pieces`, for `exclude`."""
        first = 0
        for name, rows in [(file.path, file.rows) for file in self.files()] or [
            (self.name, int(self.block_rows.sum()))
        ]:
            yield FileRows(name, range(rows), range(first, first := first + rows))

    def former_fingerprints(self) -> list[str]:
        """Those that it had without the options that settle what plait once assumed. Off the hot path."""
        return []

    def advice_on_state(self) -> str:
        """What else to say, after a space, of a state that has another fingerprint."""
        return ""

    def stamps(self) -> str:
        """A digest of its files' sizes and modification stamps, as they were listed. Empty for rows in memory."""
        stamps = "".join(f"{file.size} {file.stamp};" for file in self._files)
        return xxhash.xxh3_64_hexdigest(stamps.encode()) if stamps else ""

    def bad_records(self) -> Iterator[SkippedRecord]:
        """Every record that on_error="skip" left out."""
        return iter(())

    def select(self: S, columns: Sequence[str]) -> S:
        """The same rows with only these columns of `schema`, in this order."""
        for name in columns:
            if name not in self.schema.names:
                raise ConfigError(f"There is no column {name!r}. {suggest(name, self.schema.names)}")
        projected = copy.copy(self)
        projected.schema = pa.schema([self.schema.field(name) for name in columns])
        return projected
