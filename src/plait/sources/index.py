"""An index's file: which rows of a source were kept, and how many tokens each has. This is a stored format.

    records   one for each row of the blocks that it covers. It begins with a uint32: the row's tokens, or DROPPED or
              UNMEASURED. In format 2 the footer's `columns` follow, without padding; they are 0 in a dropped row.
    table     a BLOCK for each of those blocks
    footer    JSON
    tail      the footer's size as a uint64, and a checksum of the table and the footer

Numbers are little-endian. Only the table and the footer are held in memory.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from plait.errors import DataError
from plait.io.file import File
from plait.order.grouping import offsets_of
from plait.order.hashing import Ints
from plait.rows.buffers import to_arrow
from plait.sources.base import Source

FORMAT = 1
FORMAT_WITH_COLUMNS = 2  # that of an index with more than the main column
LENGTH = "length"  # the main column
DROPPED, UNMEASURED = 2**32 - 1, 2**32 - 2  # a row that was not kept, and a kept one that has no input_ids
BLOCK = np.dtype([("rows", "<u4"), ("checksum", "<u4"), ("tokens", "<i8")])  # its kept rows, and their tokens
_TAIL = struct.Struct("<Q8s")

StoredColumn = tuple[str, str, tuple[int, ...]]  # its name, its NumPy type, and its shape, which is always ()
Records = npt.NDArray[Any]  # a structured array, whose first field is LENGTH


class _Versioned(msgspec.Struct):
    format: int


class Footer(_Versioned, omit_defaults=True):
    made_from: dict[str, str]
    first_block: int
    blocks: int
    rows: int  # stored in those blocks
    filtered_rows: int
    measured: bool  # whether the main column has lengths
    columns: list[StoredColumn] = []  # besides the main one

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype([(LENGTH, "<u4"), *self.columns])


class IndexFile(NamedTuple):
    """An index file, and the parts of it that every rank needs."""

    file: File
    footer: Footer
    table: npt.NDArray[Any]  # of BLOCK


class RowIndex:
    """The index of one source. Its blocks are the source's, and each is loaded like one of the source."""

    in_memory = False

    def __init__(self, opened: IndexFile, source: Source) -> None:
        file, footer, table = opened
        self.name, self.remote, self._file, self.source = file.name, file.remote, file, source
        self.filtered_rows, self._first = footer.filtered_rows, footer.first_block
        covered = slice(footer.first_block, footer.first_block + footer.blocks)
        self._dtype, self._checksums = footer.dtype, table["checksum"].copy()
        self._offsets = self._dtype.itemsize * offsets_of(source.block_rows[covered])
        columns = msgspec.json.encode(footer.columns) if footer.columns else b""
        self.fingerprint = xxhash.xxh3_64_hexdigest(table.tobytes() + columns)
        self.block_rows, tokens = np.zeros((2, len(source.block_rows)), np.int64)
        self.block_rows[covered], tokens[covered] = table["rows"], table["tokens"]
        self.block_tokens: Ints | None = tokens if footer.measured else None
        self.rows = int(self.block_rows.sum())
        self.stored_rows = int(source.block_rows[self.block_rows > 0].sum())  # of the blocks that keep any

    def records(self, block: int) -> Records:
        """Those of all the block's rows, dropped ones too."""
        start, stop = self._offsets[block - self._first : block - self._first + 2].tolist()
        data = self._file.read(start, stop - start)
        if _checksum(data) != self._checksums[block - self._first]:
            raise _damaged(self.name)
        return np.frombuffer(data, self._dtype)

    def load(self, block: int) -> pa.RecordBatch:
        """The kept rows: their numbers within the block as "row", their "length", and then the further columns."""
        records = self.records(block)
        rows = np.flatnonzero(records[LENGTH] != DROPPED)
        columns = {"row": rows, LENGTH: records[LENGTH][rows].astype(np.int64)}
        columns |= {name: records[name][rows] for name in (self._dtype.names or ())[1:]}
        return pa.RecordBatch.from_arrays(list(map(to_arrow, columns.values())), list(columns))

    def prepare_load(self, block: int) -> bool:
        return not self.remote

    def is_mapped(self, block: int) -> bool:
        return False


def open_index(file: File) -> IndexFile:
    tail = file.read(file.size - _TAIL.size, _TAIL.size) if file.size >= _TAIL.size else bytes(_TAIL.size)
    size, checksum = _TAIL.unpack(tail)
    start = file.size - _TAIL.size - size
    text = file.read(start, size) if start >= 0 else b""
    try:
        if (found := msgspec.json.decode(text, type=_Versioned).format) not in (FORMAT, FORMAT_WITH_COLUMNS):
            raise DataError(f"{file.name} is an index of format {found}, and this plait reads 1 and 2. Upgrade it.")
        footer = msgspec.json.decode(text, type=Footer)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise _damaged(file.name) from None
    table = start - BLOCK.itemsize * footer.blocks  # where it starts
    end = file.map(table, start + size - table) if 0 <= table <= start else b""
    if not len(end) or xxhash.xxh3_64_digest(end) != checksum or table != footer.dtype.itemsize * footer.rows:
        raise _damaged(file.name)
    return IndexFile(file, footer, np.frombuffer(end, BLOCK, footer.blocks))


def write_index(out: BinaryIO, blocks: Iterable[Records], footer: Footer, given: int) -> None:
    """Takes each block's records, and the rows `given` to the filters. It fills in what the footer says of the rows."""
    table, kinds = np.zeros(footer.blocks, BLOCK), set[bool]()
    for number, records in enumerate(blocks):
        out.write(data := records.tobytes())
        lengths = records[LENGTH]
        rows, tokens = np.count_nonzero(lengths != DROPPED), lengths[lengths < UNMEASURED]
        table[number] = rows, _checksum(data), tokens.sum()
        kinds |= {len(tokens) > 0, len(tokens) == rows} if rows else set()
    if len(kinds) > 1:
        raise DataError("Some of these rows have input_ids and some have none, so they cannot be indexed.")
    measured, filtered = kinds.pop() if kinds else footer.measured, given - int(table["rows"].sum())
    format = FORMAT_WITH_COLUMNS if footer.columns else FORMAT
    text = msgspec.json.encode(
        msgspec.structs.replace(footer, format=format, measured=measured, filtered_rows=filtered)
    )
    out.writelines([end := table.tobytes() + text, _TAIL.pack(len(text), xxhash.xxh3_64_digest(end))])


def _checksum(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data) >> 32


def _damaged(name: str) -> DataError:
    return DataError(f"The index {name} is damaged. Delete it, and index() or `plait index` will build it again.")
