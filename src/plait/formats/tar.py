"""Tar shards, as WebDataset lays them out: a unit is a run of samples, and the scan keeps where their members lie."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import xxhash

from plait.errors import DataError, located
from plait.formats.base import BadRecord, FileFormat, FileLayout, ScanOptions, Unit
from plait.formats.ranges import sampled_digest
from plait.formats.schema import batch_of, read_schema
from plait.formats.tar_headers import BLOCK, Member, is_header, members
from plait.io.file import KIB, MIB, File
from plait.rows.json_values import JSON

KEY = "__key__"
_UNIT_ROWS, _UNIT_BYTES = 1000, 8 * MIB  # part of the order
_MOST_FIELDS = 1000
_GAP, _RANGE_BYTES = 4 * KIB, MIB  # members this close share a read, until it is this long
_FIELD = re.compile(r"(?!__[^/]*__(?:/|\Z))((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
_TYPES = {
    **dict.fromkeys(("txt", "text", "transcript"), pa.string()),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), pa.int64()),
    **dict.fromkeys(("json", "jsn"), JSON),
}


class Sample(NamedTuple):
    key: str
    fields: dict[str, tuple[int, int]]  # each one's offset and size


class Range(NamedTuple):
    """Bytes that are read at once, and the members in them as (offset, size, row, field)."""

    shard: int
    start: int
    members: list[tuple[int, int, int, str]]

    @property
    def stop(self) -> int:
        return self.members[-1][0] + self.members[-1][1]


class Tar(FileFormat):
    name = "tar"
    suffixes = (".tar", ".tgz")
    magic = (b"ustar",)
    is_sequential = True

    def has_signature(self, head: bytes) -> bool:
        return head.startswith(self.magic, 257) and is_header(head[:BLOCK])

    def scan(self, file: File, options: ScanOptions) -> FileLayout:
        headers, bad, runs = xxhash.xxh3_64(), list[BadRecord](), list[list[Sample]]()
        names, keys = {KEY: pa.string()}, set[str]()
        details: dict[str, Any] = {}
        rows = start = 0
        for key, group in groupby(_fields(members(file, headers.update)), lambda each: each[0]):
            found = [(name, (member.offset, member.size)) for _, name, member in group]
            if len(fields := dict(found)) < len(found) or KEY in fields:
                twice = next(name for name, span in found if name == KEY or fields[name] != span)
                bad.append(BadRecord(0, 0, rows, 0, f"the sample {key!r} has the field {twice!r} twice"))
                continue
            if key in keys:
                details.setdefault("scattered", key)
            offset = found[0][1][0]
            if not runs or len(runs[-1]) == _UNIT_ROWS or offset - start >= _UNIT_BYTES:
                runs.append([])
                start = offset
            runs[-1].append(Sample(key, fields))
            keys.add(key)
            rows += 1
            names |= {name: _TYPES.get(name.rpartition(".")[2], pa.binary()) for name in fields if name not in names}
            if len(names) > _MOST_FIELDS:
                raise DataError(
                    f"{file.name} has over {_MOST_FIELDS:,} fields, such as {found[0][0]!r} of {key!r}. A key ends at "
                    "the first dot of a member's name, so rename the members that have a dot within their key."
                )
        units = list(map(_unit, runs))
        details["samples"] = {str(unit.offset): _packed(run) for unit, run in zip(units, runs, strict=True)}
        details["headers"] = headers.digest()
        digest = digest_of(file, details)
        schema = pa.schema(names).serialize().to_pybytes()
        return FileLayout(digest, FileLayout.pack(units), schema, bad_records=bad, details=details)

    def decode(self, file: File, layout: FileLayout, unit: Unit, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        schema = pa.schema([field for field in read_schema(layout.schema) if field.name in schema.names])
        samples = [(0, sample) for sample in samples_in(layout, unit)]
        columns = values_of(samples, schema, lambda ranges: [read_range(file, each) for each in ranges], [file])
        yield batch_of(list(map(array_of, columns, schema.types)), schema, unit.rows)


def type_of(field: str) -> pa.DataType:
    return _TYPES.get(field.rpartition(".")[2], pa.binary())


def digest_of(file: File, details: dict[str, Any]) -> str:
    """It takes the head, which a scan has read anyway, since the tail of a tar is mostly zeros."""
    return sampled_digest(file, details["headers"], lambda file: file.head())


def _fields(found: Iterator[Member]) -> Iterator[tuple[str, str, Member]]:
    return ((match[1], match[2].lower(), member) for member in found if (match := _FIELD.fullmatch(member.name)))


def _unit(run: list[Sample]) -> Unit:
    (start, _), (last, size) = min(run[0].fields.values()), max(run[-1].fields.values())
    return Unit(len(run), start, last + size - start)


def _packed(run: list[Sample]) -> bytes:
    """Every rank holds these for all shards. An offset is stored as the blocks since the last member's end, which
    is nearly always the same number, so that a sample compresses to a few bytes."""
    gaps, sizes, end = [], [], 0
    for offset, size in (span for sample in run for span in sample.fields.values()):
        gaps.append((offset - end) // BLOCK)
        sizes.append(size)
        end = offset + size + -size % BLOCK
    keys, names = [sample.key for sample in run], [list(sample.fields) for sample in run]
    return zlib.compress(msgspec.msgpack.encode([keys, names, gaps, sizes]))


def samples_in(layout: FileLayout, unit: Unit) -> list[Sample]:
    keys, names, gaps, sizes = msgspec.msgpack.decode(zlib.decompress(layout.details["samples"][str(unit.offset)]))
    spans, end = [], 0
    for gap, size in zip(gaps, sizes, strict=True):
        spans.append((offset := end + gap * BLOCK, size))
        end = offset + size + -size % BLOCK
    rest = iter(spans)
    return [Sample(key, {name: next(rest) for name in fields}) for key, fields in zip(keys, names, strict=True)]


def read_range(file: File, wanted: Range) -> list[bytes]:
    data = file.read(wanted.start, wanted.stop - wanted.start)
    return [data[offset - wanted.start : offset - wanted.start + size] for offset, size, _, _ in wanted.members]


def values_of(
    samples: Sequence[tuple[int, Sample]],
    schema: pa.Schema,
    read: Callable[[list[Range]], list[list[bytes]]],
    shards: Sequence[File],
    limit: int = 0,
) -> list[list[Any]]:
    """Each column's values. A sample comes with the number of its shard. Members of other columns are not read."""
    columns: dict[str, list[Any]] = {name: [None] * len(samples) for name in schema.names}
    dtypes = {field.name: field.type for field in schema if field.type != pa.binary()}
    wanted = sorted(
        (shard, offset, size, row, name)
        for row, (shard, sample) in enumerate(samples)
        for name, (offset, size) in sample.fields.items()
        if name in columns
    )
    ranges: list[Range] = []
    for shard, offset, size, row, name in wanted:
        last = ranges[-1] if ranges else None
        if not last or last.shard != shard or offset > min(last.stop + _GAP, last.start + _RANGE_BYTES):
            ranges.append(Range(shard, offset, []))
        ranges[-1].members.append((offset, size, row, name))
    for each, contents in zip(ranges, read(ranges), strict=True):
        for (_, _, row, name), data in zip(each.members, contents, strict=True):
            try:
                columns[name][row] = _parsed(data, dtypes[name]) if name in dtypes else data
            except (ValueError, RecursionError) as error:
                raise located(
                    DataError,
                    f"{shards[each.shard].name}, key {samples[row][1].key!r}",
                    f"the field {name!r} cannot be read ({error}). Fix it, exclude the row, or leave the field out "
                    "with columns=.",
                ) from None
    if KEY in columns:
        columns[KEY] = [sample.key for _, sample in samples]
    return list(columns.values())


def _parsed(data: bytes, dtype: pa.DataType) -> str | int:
    text = data.decode("utf-8-sig")
    if dtype == JSON:
        json.loads(text)  # a JSON column holds the text
    elif dtype == pa.int64():
        if not re.fullmatch(r"\s*[-+]?[0-9]+\s*", text) or not -(2**63) <= int(text) < 2**63:
            raise ValueError(f"{text!r:.40} is not an integer of 64 bits")
        return int(text)
    return text


def array_of(values: list[Any], dtype: pa.DataType) -> pa.Array:
    return JSON.wrap_array(pa.array(values, pa.string())) if dtype == JSON else pa.array(values, dtype)
