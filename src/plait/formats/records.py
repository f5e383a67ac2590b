"""What all text formats share: cutting a stream of records into units, and finding a row's line again."""

from __future__ import annotations

import sys
from abc import abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from plait.errors import DataError
from plait.formats.base import BadRecord, FileFormat, FileLayout, ScanOptions, Unit
from plait.formats.inference import InferredType, join
from plait.io.file import KIB, MIB, File, FileChanged
from plait.order.hashing import Ints

Mask = npt.NDArray[np.bool_]
Details = dict[str, Any]
Checked = tuple[InferredType, dict[int, str]]  # the type of the good records, and the cause of each bad one

BOM = b"\xef\xbb\xbf"
LF, CR = b"\n\r"
UNIT_RECORDS = 1_000


def unit_bytes(offset: int) -> int:
    """A unit that starts here ends with the record that brings it to this size. Part of the state format.

    Units grow along the file: a small file still has many to share among ranks, a large one few to catalog.
    """
    return min(max(offset // 16, 128 * KIB), 4 * MIB)


@dataclass
class Records:
    """Whole records, one after another."""

    data: memoryview
    ends: Ints  # of each record, past its terminator
    line: int  # on which the first starts

    @cached_property
    def codes(self) -> npt.NDArray[np.uint8]:
        return np.frombuffer(self.data, np.uint8)

    @cached_property
    def starts(self) -> Ints:
        return np.concatenate([[0], self.ends[:-1]]).astype(np.int64)

    def record(self, index: int | np.integer[Any]) -> bytes:
        return bytes(self.data[self.starts[index] : self.ends[index]])

    def made_of(self, filler: bytes) -> Mask:
        """Which records have nothing but these bytes, after any byte-order mark."""
        suspect = np.zeros(256, bool)
        suspect[list(filler + BOM[:1])] = True
        found = suspect[self.codes[self.starts]]
        for index in np.flatnonzero(found):
            found[index] = not self.record(index).removeprefix(BOM).strip(filler)
        return found

    def only(self, keep: Mask) -> Records:
        lengths = self.ends - self.starts
        return Records(self.codes[np.repeat(keep, lengths)].data, np.cumsum(lengths[keep]), self.line)

    def strings(self) -> pa.Array:
        """Each record with its terminator, not yet known to be UTF-8."""
        offsets = np.concatenate([[0], self.ends]).astype(np.int32)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(self.data)]
        return pa.Array.from_buffers(pa.string(), len(self.ends), buffers)

    def encoding_faults(self) -> dict[int, str]:
        try:
            self.strings().validate(full=True)
        except pa.ArrowInvalid:
            return {i: fault for i in range(len(self.ends)) if (fault := encoding_fault(self.record(i)))}
        return {}


def encoding_fault(record: bytes) -> str | None:
    try:
        record.decode()
    except UnicodeDecodeError as error:
        return f"byte {error.start + 1} (0x{record[error.start]:02x}) is not valid UTF-8"
    return None


def checksum(data: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(data) >> 1


def positions(data: bytes | memoryview, byte: int) -> Ints:
    codes = np.frombuffer(data, np.uint8)
    if len(codes) <= MIB:
        return np.flatnonzero(codes == byte)
    # A window at a time, the mask stays in the processor's cache.
    return np.concatenate([np.flatnonzero(codes[at : at + MIB] == byte) + at for at in range(0, len(codes), MIB)])


class TextFormat(FileFormat):
    """A text format. By default a record is a line."""

    is_text = True
    option_names: tuple[str, ...] = ("encoding",)

    def is_sequential(self, layout: FileLayout) -> bool:
        return True

    def begin(self, file: File) -> Details:
        """What the head of the file shows: the `offset` and `line` of its first record, and any dialect.

        With an `end`, the records stop at that offset.
        """
        return {"offset": len(BOM) if file.head().startswith(BOM) else 0, "line": 1}

    def ends(self, data: bytes, details: Details) -> Ints:
        """The end of each whole record in `data`, which starts at a record."""
        return positions(data, LF) + 1

    def finish(self, rest: bytes, details: Details) -> None:
        """Raises ValueError if a file cannot end with these bytes, which no terminator follows."""

    def record_lines(self, records: Records) -> tuple[Ints, int]:
        """The line of each record, and the line on which the next unit starts."""
        return records.line + np.arange(len(records.ends)), records.line + len(records.ends)

    def blanks(self, records: Records, details: Details) -> Mask:
        """Which records stand for no row."""
        return np.zeros(len(records.ends), bool)

    @abstractmethod
    def check(self, records: Records, lines: Ints, seen: InferredType, details: Details, max_depth: int) -> Checked:
        """Checks a unit's records, none of them blank. `seen` is the type inferred from the file before it."""

    @abstractmethod
    def parse(self, data: bytes | memoryview, details: Details, schema: pa.Schema) -> pa.Table:
        """The rows of a unit of good records."""

    def scan(self, file: File, options: ScanOptions) -> FileLayout:
        return self.scan_from(file, self.begin(file), options)

    def scan_from(self, file: File, details: Details, options: ScanOptions) -> FileLayout:
        digest = xxhash.xxh3_64(file.head()[: details["offset"]])
        units, bad_records, inferred, rows = [], [], InferredType("struct"), 0
        with closing(file.chunks()) as chunks:  # the source of the chunks may hold a lock
            for offset, records, lines in self._units(chunks, file.name, details, options.max_line_bytes):
                filled = ~self.blanks(records, details)
                indices = np.flatnonzero(filled)
                found, faults = InferredType("struct"), dict[int, str]()
                if len(indices):
                    dense = records if filled.all() else records.only(filled)
                    found, faults = self.check(dense, lines[indices], inferred, details, options.max_depth)
                for before, index in enumerate(sorted(faults)):
                    record, row = int(indices[index]), rows + index - before
                    bad_records.append(BadRecord(offset, record, row, int(lines[record]), faults[index]))
                    if not options.skip:
                        raise bad_records[0].error(file.name)
                good = len(indices) - len(faults)
                units.append(
                    Unit(good, offset, len(records.data), records.line, len(records.ends), checksum(records.data))
                )
                digest.update(b"%d;" % units[-1].checksum)
                inferred, rows = join(inferred, found), rows + good
        packed = FileLayout.pack(units)
        return FileLayout(digest.hexdigest(), packed, inferred=inferred, bad_records=bad_records, details=details)

    def _units(
        self, chunks: Iterator[bytes], name: str, details: Details, limit: int
    ) -> Iterator[tuple[int, Records, Ints]]:
        """Each unit with its offset and its records' lines, however the bytes arrive."""
        offset, line = details["offset"], details["line"]
        chunks = _between(chunks, offset, details.get("end", sys.maxsize))
        data, over = _extend(b"", chunks, 1)
        while True:
            ends = self.ends(data, details)
            rest = int(ends[-1]) if len(ends) else 0
            edges = np.concatenate([[0], ends, [len(data)]]).astype(np.int64)
            too_long = edges[:-1][np.diff(edges) > limit]
            at = int(too_long[0]) if len(too_long) else rest
            try:
                if len(too_long):
                    raise ValueError(
                        f"the record is longer than max_line_bytes={limit:,}. If it should be, raise the limit."
                    )
                if over:
                    self.finish(data[rest:], details)
                    ends = edges[1:] if rest < len(data) else ends
            except ValueError as error:
                raise DataError(f"{name}, line {line + self.lines_before(data, at)}: {error}") from None
            first = start = 0
            while first < len(ends):
                last = min(first + UNIT_RECORDS - 1, int(ends.searchsorted(start + unit_bytes(offset))))
                if last >= len(ends) and not over:
                    break
                unit_ends = ends[first : last + 1] - start
                records = Records(memoryview(data)[start : start + unit_ends[-1]], unit_ends, line)
                lines, line = self.record_lines(records)
                yield offset, records, lines
                first, start, offset = last + 1, start + len(records.data), offset + len(records.data)
            if over:
                return
            # Read enough for a unit. An unfinished record is doubled, which keeps the work on a huge one linear.
            left, unended = len(data) - start, len(data) - rest
            least = max(1, unit_bytes(offset) - left, min(unended, limit - unended))
            data, over = _extend(memoryview(data)[start:], chunks, least)

    def lines_before(self, data: bytes, record: int) -> int:
        """How many lines of `data` lie before the record that starts at this offset."""
        return data.count(b"\n", 0, record)

    def decode(self, file: File, layout: FileLayout, unit: Unit, schema: pa.Schema) -> list[pa.RecordBatch]:
        return list(self.parse(self.good_bytes(file, layout, unit), layout.details, schema).to_batches())

    def good_bytes(self, file: File, layout: FileLayout, unit: Unit) -> bytes | memoryview:
        """A unit's bytes, without its blank and bad records."""
        if unit.records == unit.rows:
            return _read(file, unit)
        records, good = self._reread(file, layout, unit)
        return records.only(good).data

    def lines(self, file: File, layout: FileLayout, unit: Unit) -> list[int]:
        if unit.records == unit.rows and type(self).record_lines is TextFormat.record_lines:  # each line is a row
            return list(range(unit.line, unit.line + unit.rows))
        records, good = self._reread(file, layout, unit)
        return list(self.record_lines(records)[0][good].tolist())

    def split(self, data: bytes | memoryview, details: Details, line: int = 1) -> Records:
        """A unit's bytes as records; the last may lack its terminator."""
        ends = self.ends(bytes(data), details)
        closed = len(ends) and ends[-1] == len(data)
        return Records(memoryview(data), ends if closed else np.append(ends, len(data)), line)

    def _reread(self, file: File, layout: FileLayout, unit: Unit) -> tuple[Records, Mask]:
        records = self.split(_read(file, unit), layout.details, unit.line)
        good = ~self.blanks(records, layout.details)
        first, last = (
            find(layout.bad_records, unit.offset, key=attrgetter("offset")) for find in (bisect_left, bisect_right)
        )
        good[[bad.record for bad in layout.bad_records[first:last]]] = False
        return records, good


def _between(chunks: Iterator[bytes], start: int, end: int) -> Iterator[bytes]:
    for chunk in chunks:
        yield chunk[max(start, 0) : max(end, 0)]
        start, end = start - len(chunk), end - len(chunk)


def _extend(data: bytes | memoryview, chunks: Iterator[bytes], least: int) -> tuple[bytes, bool]:
    """`data` and at least so many more bytes, and whether the chunks ran out first."""
    pieces = [data]
    while least > 0 and (chunk := next(chunks, None)) is not None:
        pieces.append(chunk)
        least -= len(chunk)
    return b"".join(pieces), least > 0


def _read(file: File, unit: Unit) -> bytes:
    data = file.read(unit.offset, unit.length)
    if checksum(data) != unit.checksum:
        raise FileChanged(file.name)
    return data
