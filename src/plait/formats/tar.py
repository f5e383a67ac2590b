"""Tar shards, as WebDataset lays them out: a unit is a run of samples, and the scan keeps where their members lie.

Members that share a key are one sample wherever they lie, unless the key comes again with the same fields. A link gives
the content of its target. Base names that start with a dot and `__name__` entries are left out, and no member is
extracted to disk. A sample with a field twice or a link to nothing is a bad record. Samples that are parted between
shards or folders are refused. The catalog keeps about ten bytes for each sample.
"""

from __future__ import annotations

import gzip
import heapq
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import xxhash

from plait.errors import DataError, located
from plait.formats.base import BadRecord, FileFormat, FileLayout, ScanOptions, Unit
from plait.formats.options import flag_option, option_hint
from plait.formats.ranges import sampled_digest
from plait.formats.schema import batch_of, read_schema
from plait.formats.tar_headers import BLOCK, Member, is_header, link_contents, members
from plait.io.file import KIB, MIB, File
from plait.rows.json_values import JSON

KEY = "__key__"
_UNIT_ROWS, _UNIT_BYTES = 1000, 8 * MIB  # part of the order
_MOST_FIELDS = 1000
_PROBES = 16  # of a shard's samples that lack a field, so many are looked for in the other shards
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


class _Found(NamedTuple):
    """A sample during the scan, or a part of one."""

    sample: Sample
    start: int  # with `stop`, where its own members lie. What it links to may lie anywhere.
    stop: int
    fault: str = ""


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
    option_names = ("adjacent",)

    def is_sequential(self, layout: FileLayout) -> bool:
        return not layout.details.get("regrouped")

    def has_signature(self, head: bytes) -> bool:
        return head.startswith(self.magic, 257) and is_header(head[:BLOCK])

    def scan(self, file: File, options: ScanOptions) -> FileLayout:
        headers, bad, runs = xxhash.xxh3_64(), list[BadRecord](), list[list[_Found]]()
        stored = list(members(file, headers.update))
        is_adjacent = flag_option(options.format_options, "adjacent")
        links = {} if is_adjacent else link_contents(stored)
        parts = list(_parts(stored, links))
        whole = parts if is_adjacent else _joined(parts)
        names, rows = {KEY: pa.string()}, 0
        for each in whole:
            if each.fault:
                bad.append(BadRecord(0, 0, rows, 0, f"the sample {each.sample.key!r} {each.fault}"))
                continue
            if not runs or len(runs[-1]) == _UNIT_ROWS or each.start - runs[-1][0].start >= _UNIT_BYTES:
                runs.append([])
            runs[-1].append(each)
            rows += 1
            names |= {name: type_of(name) for name in each.sample.fields if name not in names}
            if len(names) > _MOST_FIELDS:
                raise DataError(
                    f"{file.name} has over {_MOST_FIELDS:,} fields, such as {list(names)[-1]!r}. A key ends at the "
                    "first dot of a member's name, so rename the members that have a dot within their key."
                )
        units = [Unit(len(run), run[0].start, run[-1].stop - run[0].start) for run in runs]
        samples = [[each.sample for each in run] for run in runs]
        if not is_adjacent and len(names) > 2:
            _refuse_folders_of_fields(file, [each for run in samples for each in run], len(names) - 1)
        details: dict[str, Any] = {
            "samples": {str(unit.offset): _packed(run) for unit, run in zip(units, samples, strict=True)},
            "headers": headers.digest(),
            "regrouped": whole is not parts or any(_FIELD.fullmatch(link.name) for link in links),
            "probes": [] if is_adjacent else _probes([each for run in samples for each in run], len(names) - 1),
            "limit": options.max_line_bytes,
        }
        digest = digest_of(file, details)
        schema = pa.schema(names).serialize().to_pybytes()
        return FileLayout(digest, FileLayout.pack(units), schema, bad_records=bad, details=details)

    def decode(self, file: File, layout: FileLayout, unit: Unit, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        schema = pa.schema([field for field in read_schema(layout.schema) if field.name in schema.names])
        samples = [(0, sample) for sample in samples_in(layout, unit)]
        limit = layout.details.get("limit", ScanOptions().max_line_bytes)

        def read_all(ranges: list[Range]) -> list[list[bytes]]:
            return [read_range(file, each) for each in ranges]

        columns = values_of(samples, schema, read_all, [file], limit)
        yield batch_of(list(map(array_of, columns, schema.types)), schema, unit.rows)


def digest_of(file: File, details: dict[str, Any]) -> str:
    """It takes the head, which a scan has read anyway, since the tail of a tar is mostly zeros."""
    return sampled_digest(file, details["headers"], lambda file: file.head())


def type_of(field: str) -> pa.DataType:
    return _TYPES.get(field.removesuffix(".gz").rpartition(".")[2], pa.binary())


def may_lack_members(layout: FileLayout) -> bool:
    """Whether a scan from before links were followed has a sample that lacks one of the shard's fields."""
    if "regrouped" in layout.details or not layout.units:
        return False
    width = len(read_schema(layout.schema)) - 1
    units = (Unit(*each) for each in layout.table().tolist())
    return any(len(sample.fields) < width for unit in units for sample in samples_in(layout, unit))


def _parts(stored: list[Member], links: dict[Member, Member | None]) -> Iterator[_Found]:
    """Each run of members that share a key."""
    counted = (member for member in stored if member.target is None or member in links)
    named = ((match[1], match[2].lower(), member) for member in counted if (match := _FIELD.fullmatch(member.name)))
    for key, group in groupby(named, itemgetter(0)):
        fields, fault, start, stop = dict[str, tuple[int, int]](), "", 0, 0
        for _, name, member in group:
            if name in fields or name == KEY:
                fault = f"has the field {name!r} twice"
            elif member.target is None:
                fields[name] = member.offset, member.size
                start, stop = start or member.offset, member.offset + member.size
            elif content := links[member]:
                fields[name] = content.offset, content.size
            else:
                fault = f"has {name!r} as a link to {member.target!r}, which is not in the tar"
        yield _Found(Sample(key, fields), start or member.offset, stop or member.offset, fault)


def _joined(parts: list[_Found]) -> list[_Found]:
    """Parts of one key are one sample if they share no field, and several if they have the same fields.

    It gives the very same list if nothing is joined.
    """
    if len({part.sample.key for part in parts}) == len(parts):
        return parts
    by_key = dict[str, list[_Found]]()
    for part in parts:
        by_key.setdefault(part.sample.key, []).append(part)
    whole: list[_Found] = []
    for key, alike in by_key.items():
        fields = {name: span for part in alike for name, span in part.sample.fields.items()}
        if all(len(part.sample.fields) == len(fields) for part in alike):
            whole += alike
            continue
        fault = next((part.fault for part in alike if part.fault), "")
        if sum(len(part.sample.fields) for part in alike) > len(fields):
            fault = "lies in parts that share some of their fields"
        whole.append(_Found(Sample(key, fields), alike[0].start, alike[0].stop, fault))
    if len(whole) == len(parts):
        return parts
    # Such samples have no one place, so they form units as if they had been written in order.
    whole.sort(key=attrgetter("start"))
    edges = accumulate((sum(size + BLOCK for _, size in each.sample.fields.values()) for each in whole), initial=0)
    return [each._replace(start=start, stop=stop) for each, (start, stop) in zip(whole, pairwise(edges), strict=True)]


def _refuse_folders_of_fields(file: File, samples: list[Sample], width: int) -> None:
    """A key has its folder, so images/a.jpg and captions/a.txt would each be half a row."""
    by_name = dict[str, list[Sample]]()
    for sample in samples:
        if len(sample.fields) < width:
            by_name.setdefault(sample.key.rpartition("/")[2], []).append(sample)
    halves: list[Sample] = []
    for alike in (alike for alike in by_name.values() if len(alike) > 1):
        counts = Counter(frozenset(sample.fields) for sample in alike)
        if len(counts) > 1 == len(set(counts.values())) and sum(map(len, counts)) == len(frozenset().union(*counts)):
            halves += alike
    if 2 * len(halves) > len(samples):
        first, other = halves[0], next(each for each in halves if each.fields.keys() != halves[0].fields.keys())
        raise DataError(
            f"{file.name} has {first.key!r} and {other.key!r} with different fields, and most of its keys pair up so. "
            "If they are one sample, write its members into one folder of the tar. If each is a row, pass "
            f"{option_hint(adjacent=True)}."
        )


def _probes(samples: list[Sample], width: int) -> list[tuple[str, list[str]]]:
    """The keys and fields of those samples that would show it if the members of some lay in several shards.

    If a sorted list of files was cut, they are at the ends. Otherwise all shards' smallest keys meet.
    """
    partial = (sample for sample in samples if len(sample.fields) < width)
    smallest = [*heapq.nsmallest(_PROBES, partial, itemgetter(0)), *heapq.nsmallest(4, samples, itemgetter(0))]
    return list({key: list(fields) for key, fields in (*samples[:1], *samples[-1:], *smallest)}.items())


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
    limit: int,
) -> list[list[Any]]:
    """Each column's values. A sample comes with the number of its shard. Members of other columns are not read.

    A compressed member may unpack to `limit` bytes.
    """
    gzipped = {name for name in schema.names if name.rpartition(".")[2] == "gz"}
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
                if name in gzipped:
                    data = _unpacked(data, limit)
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


def _unpacked(data: bytes, limit: int) -> bytes:
    out = io.BytesIO()
    try:
        with gzip.open(io.BytesIO(data)) as stream:
            while out.tell() <= limit and (chunk := stream.read(MIB)):
                out.write(chunk)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"it is not gzip, or is damaged: {error}") from None
    if out.tell() > limit:
        raise ValueError(f"it unpacks to more than max_line_bytes={limit:,}, a limit that you may raise")
    return out.getvalue()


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
