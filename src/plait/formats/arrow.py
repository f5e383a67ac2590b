"""Arrow IPC, file or stream: a unit is a record batch.

pyarrow cannot say where a batch lies or how many rows it has without reading it, so the scan reads the
messages' flatbuffer headers itself. Field numbers are those of Arrow's Message.fbs and File.fbs.

A giant batch that is compressed or remote must fit in memory once.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa
import xxhash

from plait.errors import DataError
from plait.formats.base import FileFormat, FileLayout, ScanOptions, Unit
from plait.formats.flatbuffer import FlatTable
from plait.formats.ranges import open_ranges, read_ranges, sampled_digest
from plait.formats.schema import read_schema
from plait.io.file import KIB, File

MAGIC = b"ARROW1"
CONTINUATION = b"\xff\xff\xff\xff"
SCHEMA, DICTIONARY, BATCH = 1, 2, 3
_VIEW = re.compile("(string|binary|list)_view")


class Arrow(FileFormat):
    name = "arrow"
    suffixes = (".arrow", ".arrows", ".feather", ".ipc")
    magic = (MAGIC + b"\0\0", CONTINUATION)
    sliced_units = "giant"

    def scan(self, file: File, options: ScanOptions) -> FileLayout:
        details: dict[str, Any] = {}
        try:
            if (start := file.read(0, len(MAGIC))) == MAGIC:
                schema, messages, footer = _file_messages(file)
                details["dictionaries"] = bool(_blocks(footer, 2))
                details["big_endian"] = _is_big_endian(footer.follow(footer.field(1)))
                needs_reader = details["dictionaries"] or details["big_endian"]
                details["batches"] = [each.offset for each in messages] if needs_reader else []
            elif start.startswith(b"FEA1"):
                raise DataError(
                    f"{file.name} is in version 1 of Feather, which is not Arrow. Save it again with "
                    "pyarrow.feather.write_feather(pyarrow.feather.read_table(old), new)."
                )
            else:
                schema, messages = _stream_messages(file)
                details["big_endian"] = _is_big_endian(messages[0].header)
                details["schema"] = messages[0].length
                details["dictionaries"] = [
                    [each.offset, each.length, each.header.number(0, "q"), each.header.number(2, "b")]
                    for each in messages
                    if each.kind == DICTIONARY
                ]
            batches = [each for each in messages if each.kind == BATCH]
            units = [Unit(_rows(each.header), each.offset, each.length) for each in batches]
            details["compressed"] = any(each.header.field(3) for each in batches)
        except (struct.error, EOFError):
            raise DataError(f"{file.name} is cut short or damaged, if it is Arrow. Copy it again.") from None
        headers = xxhash.xxh3_64_digest(
            " ".join(schema.names).encode() + b"".join(each.header.data for each in messages)
        )
        serialized = schema.remove_metadata().serialize().to_pybytes()
        return FileLayout(sampled_digest(file, headers), FileLayout.pack(units), serialized, details=details)

    def is_zero_copy(self, layout: FileLayout) -> bool:
        needs_work = any(map(layout.details.get, ("compressed", "dictionaries", "big_endian")))
        return not needs_work and not _has_views(layout.schema)

    def decode(self, file: File, layout: FileLayout, unit: Unit, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        stored, details = read_schema(layout.schema), layout.details
        if self.is_zero_copy(layout):
            yield pa.ipc.read_record_batch(file.map(unit.offset, unit.length), stored)
            return
        fields = [index for index, name in enumerate(stored.names) if name in schema.names]
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        if details.get("batches"):
            with open_ranges(file, [(unit.offset, unit.length)]) as stream:
                yield pa.ipc.open_file(stream, options=options).get_batch(details["batches"].index(unit.offset))
            return
        # A stream of one batch, led by the dictionaries that hold at that point.
        current: dict[int, list[tuple[int, int]]] = {}
        for offset, length, key, is_delta in details["dictionaries"] or []:
            if offset < unit.offset:
                current[key] = [*(current.get(key, []) if is_delta else []), (offset, length)]
        ranges = sorted(each for parts in current.values() for each in parts)
        lead = file.read(0, details["schema"]) if ranges or details.get("big_endian") else layout.schema or b""
        data = b"".join([lead, *read_ranges(file, [*ranges, (unit.offset, unit.length)])])
        yield pa.ipc.open_stream(data, options=options).read_next_batch()


class _Message(NamedTuple):
    offset: int
    length: int
    kind: int
    header: FlatTable


def _rows(batch: FlatTable) -> int:
    """A batch's length, if its first column agrees."""
    rows, columns = batch.number(0, "q"), batch.follow(batch.field(1)).at if batch.field(1) else 0
    if rows < 0 or (columns and batch.unpack("I", columns) and batch.unpack("q", columns + 4) != rows):
        raise EOFError
    return rows


@lru_cache(64)
def _has_views(schema: bytes | None) -> bool:
    """A copy of a view still points at the same bytes, so a batch would change with a mapped file."""
    return schema is not None and any(_VIEW.search(str(dtype)) for dtype in read_schema(schema).types)


def _is_big_endian(schema: FlatTable) -> bool:
    """Only pyarrow's readers of whole files and streams swap the bytes of such batches."""
    return schema.number(0, "h") == 1


def _framing(data: bytes) -> tuple[int, int]:
    """Where a message's flatbuffer starts and ends. Files from before Arrow 0.15 lack the continuation."""
    start = 8 if data.startswith(CONTINUATION) else 4
    return start, start + struct.unpack_from("<I", data, start - 4)[0]


def _message(offset: int, data: bytes, size: int) -> _Message:
    start, end = _framing(data)
    root = FlatTable(data[start:end], 0).follow(0)
    length = end + root.number(3, "q")
    if length < end or offset + length > size:
        raise EOFError
    return _Message(offset, length, root.number(1, "B"), root.follow(root.field(2)))


def _blocks(footer: FlatTable, number: int) -> list[tuple[int, int, int]]:
    """The (offset, header length, body length) entries in a field of a file's footer."""
    if not footer.field(number):
        return []
    start = footer.follow(footer.field(number)).at + 4
    return list(struct.iter_unpack("<qi4xq", footer.data[start : start + 24 * footer.unpack("I", start - 4)]))


def _file_messages(file: File) -> tuple[pa.Schema, list[_Message], FlatTable]:
    tail = file.tail()
    length = int.from_bytes(tail[-10:-6], "little") + 10
    if not tail.endswith(MAGIC) or length > file.size - 8:
        raise EOFError
    data = tail[-length:] if length <= len(tail) else file.read(file.size - length, length)
    footer = FlatTable(data, 0).follow(0)
    schema = pa.ipc.open_file(MAGIC + b"\0\0" + data).schema
    blocks = _blocks(footer, 3)
    if any(offset < 0 or header < 0 for offset, header, _ in blocks):
        raise EOFError
    headers = read_ranges(file, [(offset, header) for offset, header, _ in blocks])
    messages = [_message(block[0], data, file.size) for block, data in zip(blocks, headers, strict=True)]
    return schema, messages, footer


def _stream_messages(file: File) -> tuple[pa.Schema, list[_Message]]:
    messages, offset = [], 0
    while offset < file.size:
        data = file.read(offset, 4 * KIB)
        start, end = _framing(data)
        if start == end:
            if offset + end < file.size:
                raise DataError(f"{file.name} goes on after the end of its Arrow stream. Save each stream apart.")
            break
        if offset + end > file.size:
            raise EOFError
        messages.append(_message(offset, data if end <= len(data) else file.read(offset, end), file.size))
        offset += messages[-1].length
    if not messages or messages[0].kind != SCHEMA:
        raise EOFError
    return pa.ipc.read_schema(pa.py_buffer(file.read(0, messages[0].length))), messages
