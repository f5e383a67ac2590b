"""Parquet: a unit is a row group."""

from __future__ import annotations

import os
import re
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import pyarrow as pa

from plait.errors import DataError
from plait.formats.base import FileFormat, FileLayout, ScanOptions, Unit, is_giant
from plait.formats.ranges import open_ranges, sampled_digest
from plait.io.file import KIB, MIB, File

MAGIC = b"PAR1"
PAGE = 64 * KIB
NO_ROWS = b"\x19\x0c\x16\0\x16\0\0"  # the entry of a row group with no columns, bytes or rows


class Parquet(FileFormat):
    name = "parquet"
    suffixes = (".parquet", ".pq", ".parq")
    magic = (MAGIC, b"PARE")
    end_magic = b"\0" + MAGIC
    sliced_units = "giant"

    def scan(self, file: File, options: ScanOptions) -> FileLayout:
        tail = file.tail()
        length = int.from_bytes(tail[-8:-4], "little") + 8
        if tail.endswith(b"PARE"):
            raise DataError(f"{file.name} is an encrypted Parquet file. Decrypt it first.")
        if not tail.endswith(MAGIC) and not MAGIC.startswith(file.head()[: len(MAGIC)]):
            raise DataError(f"{file.name} is not a Parquet file: it neither starts nor ends like one.")
        if not tail.endswith(MAGIC) or length > file.size - len(MAGIC):
            raise DataError(f"{file.name} has no Parquet footer, so it is probably cut short. Copy it again.")
        footer = tail[-length:] if length <= len(tail) else file.read(file.size - length, length)
        reader = _reader(pa.BufferReader(MAGIC + footer))
        groups = map(reader.metadata.row_group, range(reader.num_row_groups))
        units = [Unit(group.num_rows, index, group.total_byte_size) for index, group in enumerate(groups)]
        rows = [unit.rows for unit in units]
        if min(rows, default=0) < 0 or reader.metadata.num_rows not in (0, sum(rows)):  # some writers leave 0
            raise DataError(f"{file.name} has a damaged Parquet footer. Copy it again.")
        schema = reader.schema_arrow.remove_metadata().serialize().to_pybytes()
        details = {"footer": length, **(_index(footer, reader.metadata) if length > 32 * KIB else {})}
        return FileLayout(sampled_digest(file, footer), FileLayout.pack(units), schema, details=details)

    def decode(self, file: File, layout: FileLayout, unit: Unit, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        details = layout.details
        if "starts" in details:
            start, end = struct.unpack_from("<2I", details["starts"], 4 * unit.offset)
            entry = _footer_part(file, file.size - details["footer"], start, end)
            (metadata, owners), number = _parse(_footer_of_one(details, entry)), 0
        else:
            (metadata, owners), number = _whole_footer(file, details["footer"]), unit.offset
        names = set(schema.names)
        leaves = [leaf for leaf, owner in enumerate(owners) if owner in names]
        if is_giant(unit.rows, unit.length):
            with file.open() as stream:
                reader = _reader(stream, metadata=metadata, buffer_size=4 * MIB)
                rows = max(1, min(8_192, unit.rows * 8 * MIB // max(unit.length, 1)))
                yield from reader.iter_batches(rows, [number], leaves, use_threads=False)
        else:
            group = metadata.row_group(number)
            with open_ranges(file, (_range(group.column(leaf)) for leaf in leaves)) as stream:
                table = _reader(stream, metadata=metadata).read_row_group(number, leaves, use_threads=False)
            yield from table.to_batches()


def _reader(stream: Any, **options: Any) -> Any:
    """The reader inside ParquetFile. It picks columns by number, where a dot in a name is ambiguous."""
    from pyarrow.parquet import ParquetFile

    return ParquetFile(stream, pre_buffer=False, page_checksum_verification=True, **options).reader


def _parse(footer: bytes) -> tuple[Any, list[str]]:
    """The metadata, and the column that each of its leaves belongs to."""
    reader = _reader(pa.BufferReader(MAGIC + footer))
    return reader.metadata, [path[0] for path in reader.column_paths]


@lru_cache(maxsize=64)
def _whole_footer(file: File, length: int) -> tuple[Any, list[str]]:
    return _parse(_footer_part(file, file.size - length, 0, length))


def _footer_part(file: File, footer: int, start: int, end: int) -> bytes:
    """From a remote file whole pages are fetched and kept, which spares most blocks a request."""
    if file.mappable:
        return file.read(footer + start, end - start)
    pages = b"".join(_page(file, footer + at) for at in range(start - start % PAGE, end, PAGE))
    return pages[start % PAGE :][: end - start]


def _page(file: File, offset: int) -> bytes:
    lock, held = _slot(file, offset, os.getpid())
    with lock:  # a file's blocks are often wanted together, and one of them should fetch for all
        if not held:
            held.append(file.read(offset, PAGE))
    return held[0]


@lru_cache(maxsize=512)
def _slot(file: File, offset: int, process: int) -> tuple[threading.Lock, list[bytes]]:
    """A forked process gets its own, since it may inherit a lock that is held."""
    return threading.Lock(), []


def _index(footer: bytes, metadata: Any) -> dict[str, Any]:
    """Where each row group's entry lies in a footer; nothing, if that is not certain.

    A footer of a thousand row groups outweighs one of them, and a shuffle comes to each from another file.
    With this a decode fetches and parses its own entry alone. In Thrift's compact encoding an entry starts
    with its list of column chunks, and the first chunk with its offset, metadata, type and encodings.
    """
    count = metadata.num_row_groups
    opening = re.escape(_list_of(metadata.num_columns)) + rb"\x26[\x80-\xff]*[\0-\x7f]\x1c\x15.\x19"
    starts = [match.start() for match in re.finditer(opening, footer, re.DOTALL)]
    if count < 8 or len(starts) != count or not footer[: starts[0]].endswith(_list_of(count)):
        return {}
    # "after" is the rest of the footer, and starts with one more entry. That is an empty stand-in if the end of
    # the last entry can be found, and else the last entry itself. Each guess is checked by parsing it.
    known = [(end, NO_ROWS, count - 1)] if (end := _end_of_entries(footer, metadata)) > starts[-1] else []
    for end, stand_in, tried in *known, (starts[-1], b"", 1):
        bounds = [*starts, end]
        details = {
            "before": footer[: starts[0]].removesuffix(_list_of(count)),
            "after": stand_in + footer[end:-8],
            "starts": struct.pack(f"<{count + 1}I", *bounds),
        }
        with suppress(pa.ArrowException, OSError):
            trial = _parse(_footer_of_one(details, footer[bounds[tried] : bounds[tried + 1]]))[0]
            if trial.row_group(0).equals(metadata.row_group(tried)) and trial.metadata == metadata.metadata:
                return details
    return {}


def _end_of_entries(footer: bytes, metadata: Any) -> int:
    """Where the next field seems to start, or -1. It is the list of keys and values, or else the writer's name."""
    keys = list(metadata.metadata or ())
    header, text = (_list_of(len(keys)) + b"\x18", keys[0]) if keys else (b"\x28", metadata.created_by.encode())
    return footer.rfind(header + bytes([len(text)]) + text) if 0 < len(text) < 128 else -1


def _footer_of_one(details: dict[str, Any], entry: bytes) -> bytes:
    """A footer whose first row group has this entry. An empty entry stands for the last."""
    body = b"".join([details["before"], _list_of(1 + bool(entry)), entry, details["after"]])
    return body + struct.pack("<I", len(body)) + MAGIC


def _list_of(count: int) -> bytes:
    """Thrift's header for the next field, a list of so many structs."""
    if count < 15:
        return bytes([0x19, count << 4 | 0x0C])
    digits = [count >> shift & 0x7F for shift in range(0, count.bit_length(), 7)]
    return bytes([0x19, 0xFC, *(digit | 0x80 for digit in digits[:-1]), digits[-1]])


def _range(chunk: Any) -> tuple[int, int]:
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    return start, chunk.total_compressed_size
