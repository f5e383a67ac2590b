"""What all text formats share: cutting a stream of records into runs, and finding a row's line again."""

from __future__ import annotations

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
from plait.formats.base import KIB, MIB, Changed, Contents, FileFormat, FileLayout, Flaw, Ints, ScanOptions, Unit
from plait.formats.inference import InferredType, join

Mask = npt.NDArray[np.bool_]
Details = dict[str, Any]
Checked = tuple[InferredType, dict[int, str]]  # the shape of the good records, and the cause of each bad one

BOM = b"\xef\xbb\xbf"
LF, CR = b"\n\r"
RUN_RECORDS = 1_000


def run_bytes(offset: int) -> int:
    """A run that starts here ends with the record that brings it to this size. Part of the state format.

    Runs grow along the file: a small file still has many to share among ranks, a large one few to catalog.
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

    def begin(self, file: Contents) -> Details:
        """What the head of the file tells: the `offset` and `line` of its first record, and any dialect."""
        return {"offset": len(BOM) if file.head().startswith(BOM) else 0, "line": 1}

    def ends(self, data: bytes, details: Details) -> Ints:
        """The end of each whole record in `data`, which starts at a record."""
        return positions(data, LF) + 1

    def finish(self, rest: bytes, details: Details) -> None:
        """Raises ValueError if a file cannot end with these bytes, which no terminator follows."""

    def record_lines(self, run: Records) -> tuple[Ints, int]:
        """The line of each record, and the line on which the next run starts."""
        return run.line + np.arange(len(run.ends)), run.line + len(run.ends)

    def blanks(self, run: Records, details: Details) -> Mask:
        """Which records stand for no row."""
        return np.zeros(len(run.ends), bool)

    @abstractmethod
    def check(self, run: Records, lines: Ints, seen: InferredType, details: Details, rules: ScanOptions) -> Checked:
        """Judges a run that has no blanks. `seen` is the shape of the file before it."""

    @abstractmethod
    def parse(self, data: bytes | memoryview, details: Details, schema: pa.Schema) -> pa.Table:
        """The rows of a run of good records."""

    def scan(self, file: Contents, rules: ScanOptions) -> FileLayout:
        return self.scan_from(file, self.begin(file), rules)

    def scan_from(self, file: Contents, details: Details, rules: ScanOptions) -> FileLayout:
        digest = xxhash.xxh3_64(file.head()[: details["offset"]])
        units, flaws, shape, rows = [], [], InferredType("struct"), 0
        with closing(file.chunks()) as chunks:  # the source of the chunks may hold a lock
            for offset, run, lines in self._runs(chunks, file.name, details, rules.max_line_bytes):
                filled = ~self.blanks(run, details)
                records = np.flatnonzero(filled)
                found, faults = InferredType("struct"), dict[int, str]()
                if len(records):
                    dense = run if filled.all() else run.only(filled)
                    found, faults = self.check(dense, lines[records], shape, details, rules)
                for before, index in enumerate(sorted(faults)):
                    record, row = int(records[index]), rows + index - before
                    flaws.append(Flaw(offset, record, row, int(lines[record]), faults[index]))
                    if not rules.skip:
                        raise flaws[0].error(file.name)
                good = len(records) - len(faults)
                units.append(Unit(good, offset, len(run.data), run.line, len(run.ends), checksum(run.data)))
                digest.update(b"%d;" % units[-1].checksum)
                shape, rows = join(shape, found), rows + good
        return FileLayout(digest.hexdigest(), FileLayout.pack(units), shape=shape, flaws=flaws, details=details)

    def _runs(
        self, chunks: Iterator[bytes], name: str, details: Details, limit: int
    ) -> Iterator[tuple[int, Records, Ints]]:
        """Each run with its offset and its records' lines, however the bytes arrive."""
        offset, line = details["offset"], details["line"]
        data, over = _extend(b"", chunks, offset + 1)
        data = data[offset:]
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
                last = min(first + RUN_RECORDS - 1, int(ends.searchsorted(start + run_bytes(offset))))
                if last >= len(ends) and not over:
                    break
                run_ends = ends[first : last + 1] - start
                run = Records(memoryview(data)[start : start + run_ends[-1]], run_ends, line)
                lines, line = self.record_lines(run)
                yield offset, run, lines
                first, start, offset = last + 1, start + len(run.data), offset + len(run.data)
            if over:
                return
            # Enough for a run; and doubling a record that is still open keeps the work on a huge one linear.
            left, unended = len(data) - start, len(data) - rest
            least = max(1, run_bytes(offset) - left, min(unended, limit - unended))
            data, over = _extend(memoryview(data)[start:], chunks, least)

    def lines_before(self, data: bytes, record: int) -> int:
        """How many lines of `data` lie before the record that starts at this offset."""
        return data.count(b"\n", 0, record)

    def decode(self, file: Contents, layout: FileLayout, unit: Unit, schema: pa.Schema) -> list[pa.RecordBatch]:
        data: bytes | memoryview
        if unit.records == unit.rows:
            data = _read(file, unit)
        else:
            run, good = self._reread(file, layout, unit)
            data = run.only(good).data
        return list(self.parse(data, layout.details, schema).to_batches())

    def lines(self, file: Contents, layout: FileLayout, unit: Unit) -> list[int]:
        run, good = self._reread(file, layout, unit)
        return list(self.record_lines(run)[0][good].tolist())

    def split(self, data: bytes | memoryview, details: Details, line: int = 1) -> Records:
        """A unit's bytes as records; the last may lack its terminator."""
        ends = self.ends(bytes(data), details)
        closed = len(ends) and ends[-1] == len(data)
        return Records(memoryview(data), ends if closed else np.append(ends, len(data)), line)

    def _reread(self, file: Contents, layout: FileLayout, unit: Unit) -> tuple[Records, Mask]:
        run = self.split(_read(file, unit), layout.details, unit.line)
        good = ~self.blanks(run, layout.details)
        first, last = (
            find(layout.flaws, unit.offset, key=attrgetter("offset")) for find in (bisect_left, bisect_right)
        )
        good[[flaw.record for flaw in layout.flaws[first:last]]] = False
        return run, good


def _extend(data: bytes | memoryview, chunks: Iterator[bytes], least: int) -> tuple[bytes, bool]:
    """`data` and at least so many more bytes, and whether the chunks ran out first."""
    pieces = [data]
    while least > 0 and (chunk := next(chunks, None)) is not None:
        pieces.append(chunk)
        least -= len(chunk)
    return b"".join(pieces), least > 0


def _read(file: Contents, unit: Unit) -> bytes:
    data = file.read(unit.offset, unit.length)
    if checksum(data) != unit.checksum:
        raise Changed(file.name)
    return data
