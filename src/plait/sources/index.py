"""An index's file: which rows of a source were kept, and how many tokens each has. This is a stored format.

    lengths   a uint32 for each row of the blocks that it covers: the row's tokens, or DROPPED or UNMEASURED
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
DROPPED, UNMEASURED = 2**32 - 1, 2**32 - 2  # a row that was not kept, and a kept one that has no input_ids
BLOCK = np.dtype([("rows", "<u4"), ("checksum", "<u4"), ("tokens", "<i8")])  # its kept rows, and their tokens
_TAIL = struct.Struct("<Q8s")


class _Versioned(msgspec.Struct):
    format: int


class Footer(_Versioned):
    made_from: dict[str, str]
    first_block: int
    blocks: int
    rows: int  # stored in those blocks
    filtered_rows: int
    measured: bool  # whether the rows have input_ids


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
        self._offsets = 4 * offsets_of(source.block_rows[covered])
        self._checksums, self.fingerprint = table["checksum"].copy(), xxhash.xxh3_64_hexdigest(table.data)
        self.block_rows, tokens = np.zeros((2, len(source.block_rows)), np.int64)
        self.block_rows[covered], tokens[covered] = table["rows"], table["tokens"]
        self.block_tokens: Ints | None = tokens if footer.measured else None
        self.rows = int(self.block_rows.sum())
        self.stored_rows = int(source.block_rows[self.block_rows > 0].sum())  # of the blocks that keep any

    def load(self, block: int) -> pa.RecordBatch:
        """The kept rows' numbers within the block, and their lengths."""
        start, stop = self._offsets[block - self._first : block - self._first + 2].tolist()
        data = self._file.read(start, stop - start)
        if _checksum(data) != self._checksums[block - self._first]:
            raise _damaged(self.name)
        lengths = np.frombuffer(data, "<u4")
        rows = np.flatnonzero(lengths != DROPPED)
        return pa.RecordBatch.from_arrays([to_arrow(rows), to_arrow(lengths[rows].astype(np.int64))], ["row", "length"])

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
        if (found := msgspec.json.decode(text, type=_Versioned).format) != FORMAT:
            raise DataError(f"{file.name} is an index of format {found}, and this plait reads {FORMAT}. Upgrade it.")
        footer = msgspec.json.decode(text, type=Footer)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise _damaged(file.name) from None
    table_size = BLOCK.itemsize * footer.blocks
    end = file.map(4 * footer.rows, table_size + size) if start == 4 * footer.rows + table_size else b""
    if not len(end) or xxhash.xxh3_64_digest(end) != checksum:
        raise _damaged(file.name)
    return IndexFile(file, footer, np.frombuffer(end, BLOCK, footer.blocks))


def write_index(out: BinaryIO, blocks: Iterable[npt.NDArray[Any]], footer: Footer, given: int) -> None:
    """Takes each block's lengths, and the rows `given` to the filters. It fills in what the footer says of the rows."""
    table, kinds = np.zeros(footer.blocks, BLOCK), set[bool]()
    for number, lengths in enumerate(blocks):
        out.write(data := lengths.astype("<u4").tobytes())
        rows, tokens = np.count_nonzero(lengths != DROPPED), lengths[lengths < UNMEASURED]
        table[number] = rows, _checksum(data), tokens.sum()
        kinds |= {len(tokens) > 0, len(tokens) == rows} if rows else set()
    if len(kinds) > 1:
        raise DataError("Some of these rows have input_ids and some have none, so they cannot be indexed.")
    measured, filtered = kinds.pop() if kinds else footer.measured, given - int(table["rows"].sum())
    text = msgspec.json.encode(msgspec.structs.replace(footer, measured=measured, filtered_rows=filtered))
    out.writelines([end := table.tobytes() + text, _TAIL.pack(len(text), xxhash.xxh3_64_digest(end))])


def _checksum(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data) >> 32


def _damaged(name: str) -> DataError:
    return DataError(f"The index {name} is damaged. Delete it, and index() or `plait index` will build it again.")
