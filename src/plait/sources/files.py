"""A source made of files."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from plait.errors import ConfigError, DataError, SkippedRecordsWarning, column_names, one_of, suggest, whole_number
from plait.formats import unpack
from plait.formats.base import MIB, Changed, Ints, ScanOptions, Unit, is_giant
from plait.formats.plugin import PluginFormat
from plait.formats.records import Mask, TextFormat
from plait.formats.registry import CODECS
from plait.formats.schema import conform, read_schema, unite, validate
from plait.io import disk_cache
from plait.io.local import File
from plait.sources import catalog as catalogs
from plait.sources import listing, slices
from plait.sources.base import Place, Source
from plait.sources.catalog import Runner, Scan

ROWS, LENGTH = map(Unit._fields.index, ("rows", "length"))


class FileInfo(NamedTuple):
    path: str
    format: str
    compression: str | None
    size: int  # bytes, as stored
    rows: int
    blocks: int


class BadRecord(NamedTuple):
    place: Place  # its row is that of the next good record
    cause: str


def open_files(
    paths: Any,
    *,
    columns: Any = None,
    format: str | None = None,
    on_error: str = "raise",
    storage_options: Mapping[str, Any] | None = None,
    catalog: Any = None,
    max_line_bytes: int | None = None,
    max_depth: int | None = None,
    runner: Runner | None = None,
) -> FileSource:
    """Lists and scans. `runner` works like `map`, and may run the scans anywhere."""
    names = listing.path_list("paths", paths)
    columns = None if columns is None else column_names("columns", columns)
    options = listing.checked_options(storage_options)
    limits = {"max_line_bytes": (max_line_bytes, 2**31 - 8 * MIB), "max_depth": (max_depth, 256)}
    for name, (value, most) in limits.items():
        if value is not None and whole_number(name, value) > most:
            raise ConfigError(f"{name} can be {most:,} at most, not {value:,}.")
    rules = ScanOptions(
        format=None if format is None else one_of("format", format, list(CODECS)),
        skip=one_of("on_error", on_error, ["raise", "skip"]) == "skip",
        **{name: int(value) for name, (value, _) in limits.items() if value is not None},
    )
    files = listing.list_files(names, options)
    if catalog is None:
        scans = catalogs.build(files, [listing.absolute(name) for name in names], rules, runner)
    else:
        tree = listing.tree_of(listing.one_path("catalog", catalog), options)
        node = tree.node(tree.start)
        if not (node and node.file):
            raise ConfigError(f"There is no catalog file at {catalog}. Make one with Dataset.save_catalog().")
        files = [file for file in files if file.url != node.file.url]  # it may lie among the data
        scans = catalogs.load(node.file, files, rules)
    if len(files) > len(names):
        _refuse_stray_text(files, scans)
        _refuse_stray_json(files, scans)
    return FileSource(listing.title(names), files, scans, rules, columns, options)


def _refuse_stray_text(files: Sequence[File], scans: Sequence[Scan]) -> None:
    """Any script or note reads as plain text, and would add its lines to the data."""
    examples = {scan.format == "text": file.name for file, scan in zip(files, scans, strict=True) if scan.layout.units}
    if len(examples) > 1:
        raise ConfigError(
            f"{examples[True]} is plain text, unlike {examples[False]}. Choose the data files with a glob, "
            "or list the files one by one to read both kinds."
        )


def _refuse_stray_json(files: Sequence[File], scans: Sequence[Scan]) -> None:
    """A manifest.json beside the shards would add rows in which all of their columns are null."""
    filled = [(file.name, scan.layout) for file, scan in zip(files, scans, strict=True) if scan.layout.units]
    notes = {name: layout.shape for name, layout in filled if name.lower().endswith(".json") and layout.shape}
    if not 0 < len(notes) < len(filled):
        return
    columns: set[str] = set()
    for name, layout in filled:
        if name not in notes:
            columns.update(layout.shape.children if layout.shape else read_schema(layout.schema).names)
    for name, shape in notes.items():
        if columns.isdisjoint(shape.children):
            raise ConfigError(
                f"{name} shares no column with the other kinds of file. Choose the data files with a glob, "
                "or list the files one by one to read it too."
            )


class FileSource(Source):
    def __init__(
        self,
        name: str,
        files: Sequence[File],
        scans: Sequence[Scan],
        rules: ScanOptions,
        columns: Sequence[str] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self.file_count, self.remote = name, len(files), any(file.remote for file in files)
        self._files, self._scans, self._rules, self._options = files, scans, rules, dict(options or {})
        self._contents = [unpack.plain(file, scan.packing) for file, scan in zip(files, scans, strict=True)]
        self._codecs = [CODECS[scan.format] for scan in scans]
        # Text is checked block by block. Other files are checked once, when first read.
        self._unchecked = {i for i, codec in enumerate(self._codecs) if not isinstance(codec, TextFormat)}
        self._report_bad_records()
        self.schema = unite(
            (
                (file.name, types)
                for file, scan in zip(files, scans, strict=True)
                if (types := scan.layout.schema or scan.layout.shape) is not None
            ),
            columns,
        )
        self._cut_blocks()
        digest = xxhash.xxh3_64(self.block_rows.astype("<i8").tobytes())
        for scan in scans:
            if scan.layout.units:
                digest.update(f"{scan.format} {scan.layout.digest};".encode())
        self.fingerprint = digest.hexdigest()

    def _report_bad_records(self) -> None:
        self.skipped = sum(len(scan.layout.flaws) for scan in self._scans)
        for file, scan in zip(self._files, self._scans, strict=True):
            if scan.layout.flaws and not self._rules.skip:
                raise scan.layout.flaws[0].error(file.name)
        if self.skipped:
            first = [f"\n  {bad.place}: {bad.cause}" for bad, _ in zip(self.bad_records(), range(5), strict=False)]
            count = f"{self.skipped:,} bad record{'s' * (self.skipped > 1)}"
            more = "\n  ..." * (self.skipped > len(first))
            warnings.warn(
                f"Skipping {count} in {self.name}:{''.join(first)}{more}", SkippedRecordsWarning, stacklevel=5
            )

    def _cut_blocks(self) -> None:
        tables = [scan.layout.table() for scan in self._scans]
        counts = [len(table) for table in tables]

        def by_unit(of_files: Iterable[bool]) -> Mask:
            return np.repeat(np.fromiter(of_files, bool), counts)

        rows, lengths = (np.concatenate([table[:, field] for table in tables]) for field in (ROWS, LENGTH))
        text = by_unit(isinstance(codec, TextFormat) for codec in self._codecs)
        whole = by_unit(isinstance(codec, PluginFormat) for codec in self._codecs)
        parts = slices.count(rows, lengths, whole | (is_giant(rows, lengths) & ~text))
        free = by_unit(map(self._is_read_in_place, range(self.file_count)))
        packed = by_unit(bool(scan.packing) for scan in self._scans)
        self._first_unit: Ints = np.concatenate([[0], np.cumsum(counts)])  # of each file
        self._first_block: Ints = np.concatenate([[0], np.cumsum(parts)])  # of each unit
        self._free, self._sliced = np.repeat(free, parts), np.repeat(parts > 1, parts)  # by block
        self.block_rows = slices.sizes(rows, parts)

        needed = int(lengths[packed | ((parts > 1) & ~free)].sum())
        if needed and needed > (limit := disk_cache.limit()):
            warnings.warn(
                f"{self.name} unpacks to about {needed:,} bytes, but the cache holds {limit:,}, so a shuffle will "
                "unpack its files again and again. Raise PLAIT_CACHE_LIMIT, or convert it with Dataset.cache().",
                stacklevel=5,
            )

    def _is_read_in_place(self, index: int) -> bool:
        layout = self._scans[index].layout
        if not (layout.units and self._contents[index].mappable and self._codecs[index].is_zero_copy(layout)):
            return False
        stored = read_schema(layout.schema)
        return all(field.name in stored.names and stored.field(field.name).type == field.type for field in self.schema)

    def _file_blocks(self) -> list[int]:
        return list(np.diff(self._first_block[self._first_unit]).tolist())

    def _locate(self, block: int) -> tuple[int, Unit, int, int]:
        """A block's file and unit, which part of the unit it is, and of how many."""
        number = int(self._first_block.searchsorted(block, "right")) - 1
        index = int(self._first_unit.searchsorted(number, "right")) - 1
        unit = Unit(*self._scans[index].layout.table()[number - self._first_unit[index]].tolist())
        first, last = self._first_block[number : number + 2].tolist()
        return index, unit, int(block) - first, last - first

    def is_zero_copy(self, block: int) -> bool:
        return bool(self._free[block])

    def is_mapped(self, block: int) -> bool:
        return bool(self._free[block] or self._sliced[block])

    def decode(self, block: int) -> pa.RecordBatch:
        index, unit, part, parts = self._locate(block)
        file, scan = self._files[index], self._scans[index]
        if index in self._unchecked:
            self._check(index)
        with catalogs.reading(file, scan.format):
            if parts > 1 and not self._free[block]:
                key = file.url, file.stamp, unit, parts, self.schema.serialize().to_pybytes()
                return slices.read(key, partial(self._batches, index, unit), unit.rows, part, parts, file.name)
            try:
                batches = list(self._batches(index, unit, check=parts == 1))
            except Changed:
                if not isinstance(contents := self._contents[index], unpack.Unpacked):
                    raise
                disk_cache.discard(contents.path)  # it may be the copy that is damaged
                batches = list(self._batches(index, unit))
            rows = slices.joined(batches, file.name)
            if parts > 1:  # a mapped giant, of which only this part need be touched
                rows = rows.slice(unit.rows * part // parts, self.block_rows[block])
                validate(rows)
            return rows

    def _check(self, index: int) -> None:
        file, scan, codec = self._files[index], self._scans[index], self._codecs[index]
        if scan.stamp != file.stamp:  # a saved catalog, made from another copy of the data
            if catalogs.scan_file(file, self._rules, {codec.name: codec}).layout.digest != scan.layout.digest:
                raise Changed(file.name)
        elif isinstance(contents := self._contents[index], unpack.Unpacked):
            contents.discard_if_damaged()
        self._unchecked.discard(index)

    def _batches(self, index: int, unit: Unit, check: bool = True) -> Iterator[pa.RecordBatch]:
        contents, codec, rows = self._contents[index], self._codecs[index], 0
        for batch in codec.decode(contents, self._scans[index].layout, unit, self.schema):
            batch = conform(batch, self.schema, contents.name)
            if check and not isinstance(codec, TextFormat):
                validate(batch)
            rows += batch.num_rows
            yield batch
        if rows != unit.rows:
            raise DataError(f"{contents.name} gave {rows:,} rows where its scan found {unit.rows:,}.")

    def places(self, rows: Sequence[int]) -> list[Place]:
        starts = np.concatenate([[0], np.cumsum(self.block_rows)])
        lines: dict[int, list[int] | None] = {}
        places = []
        for row in map(int, rows):
            block = int(starts.searchsorted(row, "right")) - 1
            index, unit, _, _ = self._locate(block)
            if block not in lines:
                lines[block] = self._codecs[index].lines(self._contents[index], self._scans[index].layout, unit)
            in_file = row - int(starts[self._first_block[self._first_unit[index]]])
            found = lines[block]
            places.append(Place(self._files[index].name, in_file, found[row - starts[block]] if found else None))
        return places

    def select(self, columns: Sequence[str]) -> FileSource:
        for name in columns:
            if name not in self.schema.names:
                raise ConfigError(f"There is no column {name!r}. {suggest(name, self.schema.names)}")
        narrow = copy.copy(self)
        narrow.schema = pa.schema([self.schema.field(name) for name in columns])
        return narrow

    def files(self) -> list[FileInfo]:
        return [
            FileInfo(
                file.name,
                scan.format,
                unpack.compression(scan.packing),
                file.size,
                int(scan.layout.table()[:, ROWS].sum()),
                blocks,
            )
            for file, scan, blocks in zip(self._files, self._scans, self._file_blocks(), strict=True)
        ]

    def bad_records(self) -> Iterator[BadRecord]:
        """Every record that on_error="skip" left out."""
        for file, scan in zip(self._files, self._scans, strict=True):
            for flaw in scan.layout.flaws:
                yield BadRecord(Place(file.name, flaw.row, flaw.line), flaw.cause)

    def save_catalog(self, path: str | os.PathLike[str]) -> None:
        catalogs.save(listing.one_path("path", path), self._scans, self._rules, self._options)
