"""A source made of files."""

from __future__ import annotations

import copy
import os
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, cast

import numpy as np
import pyarrow as pa
import xxhash

from plait.errors import DataError, SkippedRecordsWarning, warn
from plait.formats import unpack
from plait.formats.base import FileFormat, Unit, is_giant
from plait.formats.csv import Csv
from plait.formats.inference import InferredType
from plait.formats.jsonl import JsonFormat, JsonLines
from plait.formats.records import Mask
from plait.formats.schema import conform, read_schema, unite, validate
from plait.io.atomic import discard
from plait.io.file import File, FileChanged
from plait.order.grouping import groups, offsets_of
from plait.order.hashing import Ints
from plait.rows.encoded import Decoder
from plait.rows.json_values import JSON, has_objects
from plait.sources import catalog_file, constants, slices
from plait.sources.base import FileInfo, Place, SkippedRecord, Source
from plait.sources.catalog import LENGTH, OFFSET, Catalog, FileType
from plait.sources.hive import Texts
from plait.sources.listing import TableFile
from plait.sources.pieces import Pieces
from plait.sources.scanning import digest_with, layout_of, reading
from plait.sources.streams import Streams


class FileSource(Source):
    def __init__(
        self,
        name: str,
        files: Sequence[File],
        catalog: Catalog,
        columns: Sequence[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        table_files: Mapping[str, TableFile] | None = None,
        folders: Mapping[str, Texts] | None = None,
    ) -> None:
        self.name, self.file_count, self.remote = name, len(files), any(file.remote for file in files)
        self._files, self._catalog, self._storage_options = files, catalog, storage_options
        self._scans, self._options = catalog.scans, catalog.options  # a scan may be fetched, so take few of them
        self._unpacked = list(files)
        for index in catalog.where(lambda each: each.transforms):
            self._unpacked[index] = unpack.unpacked(files[index], catalog.type_of(index).transforms)
        of_types = list(map(_format_of, catalog.types))
        self._formats = [of_types[number] for number in catalog.type_numbers.tolist()]
        # Text is checked block by block. Other files are checked once, when first read.
        self._unchecked = set(catalog.where(lambda each: not _format_of(each).is_text))
        self._touched: dict[int, int] = {}  # the `touched()` at which a file was last found unchanged
        self._streams: Streams | None = None
        self._report_bad_records()
        # A file of the same type as the one before it adds nothing to the schema.
        changes = np.flatnonzero(np.diff(catalog.type_numbers, prepend=-1)).tolist()
        self._in_tables = table_files or {}
        indexes = range(len(files)) if table_files else changes
        stated = [(files[index].name, self._types_of(index)) for index in indexes]
        self._constants = constants.Constants(files, catalog, folders or {}, self._in_tables)
        self.folder_columns = self._constants.digests
        if self.folder_columns:
            stated.append((name, self._constants.added.serialize().to_pybytes()))
        self.schema = unite(((name, types) for name, types in stated if types is not None), columns)
        self._constants.fill_gaps(files, self.schema)
        # The columns that blocks hold as JSON text.
        has_json = any(isinstance(format, JsonFormat) for format in of_types)
        self._written = {field.name for field in self.schema if has_json and has_objects(field.type)}
        self._cut_blocks()
        # Rows are decoded late only if one format can do that for all of them.
        formats = [_format_of(each) for each in catalog.types if each.has_rows]
        late = len(set(formats)) == 1 and formats[0].decoder(1) and not self._sliced.any()
        self._late_format = formats[0] if late and (not folders or isinstance(formats[0], JsonLines)) else None
        self.fingerprint = self._fingerprint(catalog.digests)

    def _fingerprint(self, digests: Sequence[str]) -> str:
        catalog = self._catalog
        digest = xxhash.xxh3_64(np.ascontiguousarray(self.block_rows, "<i8").data)
        pairs = zip(map(catalog.types.__getitem__, catalog.type_numbers.tolist()), digests, strict=True)
        digest.update("".join([f"{each.format} {of_file};" for each, of_file in pairs if each.has_rows]).encode())
        return digest.hexdigest()

    def former_fingerprints(self) -> list[str]:
        given = self._options.format_options
        settling = [name for name in ("separator", "quoting") if given.get(name)]
        if not (settling and all(isinstance(format, Csv) for format in self._formats)):
            return []
        layouts = [scan.layout for scan in self._scans]
        choices = ({name: given[name] for name in given if name not in left} for left in (*zip(settling), settling))
        return [self._fingerprint([digest_with(each.content, {}, options) for each in layouts]) for options in choices]

    def _types_of(self, index: int) -> bytes | InferredType | None:
        """A table's schema holds for all of its files, whenever they were written."""
        stored, in_table = self._catalog.type_of(index), self._in_tables.get(self._files[index].url)
        return in_table.schema if in_table else stored.schema or stored.inferred

    def values_by_file(self, name: str) -> list[Any] | None:
        """A column's value in each file, if that is known of all files that have rows without reading them."""
        found = [self._constants.of(index, [name]) for index in range(len(self._files))]
        is_known = all(found[index] for index in self._catalog.where(lambda each: each.has_rows))
        return [each.get(name) for each in found] if is_known else None

    def _stored_schema(self, index: int) -> pa.Schema:
        """The columns of a block that come from its file."""
        return constants.without(self._block_schema(), self._constants.of(index, self.schema.names))

    def _block_schema(self) -> pa.Schema:
        return pa.schema(field.with_type(JSON) if field.name in self._written else field for field in self.schema)

    def _report_bad_records(self) -> None:
        self.skipped = int(self._catalog.bad_counts.sum())
        if self.skipped and not self._options.skip:
            index = int(np.flatnonzero(self._catalog.bad_counts)[0])
            raise self._scans[index].layout.bad_records[0].error(self._files[index].name)
        if first := list(islice(self.bad_records(), 5)):
            lines = [f"Skipping {self.skipped:,} bad {'records' if first[1:] else 'record'} in {self.name}:"]
            lines += [f"  {bad.place}: {bad.cause}" for bad in first]
            lines += ["  ..." if self.skipped > len(first) else "", first[0].advice]
            warn(*filter(None, lines), category=SkippedRecordsWarning, stacklevel=8)

    def _cut_blocks(self) -> None:
        catalog = self._catalog

        def by_unit(of_files: Mask) -> Mask:
            return np.repeat(of_files, catalog.unit_counts)

        rows, lengths = catalog.unit_rows.astype(np.int64), catalog.unit_lengths
        always = by_unit(catalog.mask(lambda each: _format_of(each).sliced_units == "all"))
        if_giant = by_unit(catalog.mask(lambda each: _format_of(each).sliced_units == "giant"))
        parts = slices.count(rows, lengths, always | (if_giant & is_giant(rows, lengths)))
        mappable = np.array([file.mappable for file in self._unpacked], bool)
        zero_copy = by_unit(mappable & catalog.mask(self._decodes_without_copy) if mappable.any() else mappable)
        unpacked, sliced = by_unit(catalog.mask(lambda each: each.transforms)), parts > 1
        self._first_unit, self._first_block = offsets_of(catalog.unit_counts), offsets_of(parts)  # by file, by unit
        self._zero_copy, self._sliced, self.block_rows = zero_copy, sliced, rows  # by block
        if sliced.any():
            self._zero_copy, self._sliced = np.repeat(zero_copy, parts), np.repeat(sliced, parts)
            self.block_rows = slices.sizes(rows, parts)
        self.row_bytes = -(-int(lengths.sum(dtype=np.int64)) // max(1, int(rows.sum())))
        self.cached_bytes = int(lengths[unpacked | (sliced & ~zero_copy)].sum(dtype=np.int64))

    def _decodes_without_copy(self, file_type: FileType) -> bool:
        if not file_type.is_zero_copy:
            return False
        stored = read_schema(file_type.schema)  # a column that must be cast or filled with nulls is a copy
        fields = constants.without(self.schema, self.folder_columns)
        return all(field.name in stored.names and stored.field(field.name).type == field.type for field in fields)

    def _file_of(self, block: int) -> int:
        return bisect_right(self._first_unit, bisect_right(self._first_block, block) - 1) - 1

    def _locate(self, block: int) -> tuple[int, Unit, int, int]:
        """A block's file and unit, which part of the unit it is, and of how many. It may fetch the file's scan."""
        # Not searchsorted, which would give up the GIL and wait to get it back.
        number = bisect_right(self._first_block, block) - 1
        index = bisect_right(self._first_unit, number) - 1
        unit = Unit(*self._scans[index].layout.table()[number - self._first_unit[index]].tolist())
        first, last = self._first_block[number : number + 2].tolist()
        return index, unit, int(block) - first, last - first

    def file_blocks(self) -> Ints:
        firsts: Ints = self._first_block[self._first_unit]
        return firsts

    def streamed(self, window_rows: int, lanes: int) -> FileSource:
        twin = copy.copy(self)
        if self.cached_bytes:
            twin._streams = Streams(offsets_of(self.block_rows), window_rows, lanes)
        return twin

    def _holding(self, block: int, index: int) -> File:
        """The block's file, or as much of it as the block needs."""
        file = self._unpacked[index]
        if not (self._streams and isinstance(file, unpack.Unpacked)):
            return file
        if not self._formats[index].is_sequential(self._scans[index].layout):
            return file
        run, layout = range(*self._first_block[self._first_unit[index : index + 2]].tolist()), self._scans[index].layout
        return self._streams.take(block, run, lambda: file.stream_ranges(layout.table()[:, [OFFSET, LENGTH]].tolist()))

    def prepare_load(self, block: int) -> bool:
        if self._streams:
            self._streams.expect(block)
        if self._late_format is None:
            return self.is_zero_copy(block)
        if not self._catalog.remote:  # or else the caller would wait for the file's scan
            with suppress(DataError):  # loading the block reports a damaged catalog
                index, unit, _, _ = self._locate(block)
                return self._unpacked[index].hint(unit.offset, unit.length)
        return False

    def is_zero_copy(self, block: int) -> bool:
        """Whether decoding this block only points at the file's bytes."""
        return bool(self._zero_copy[block])

    def is_mapped(self, block: int) -> bool:
        return bool(self._zero_copy[block] or (self._sliced[block] and not self._streams))

    def decoder(self, threads: int) -> Decoder | None:
        return self._late_format.decoder(threads) if self._late_format else None

    def decodes_on_threads(self) -> bool:
        return isinstance(self._late_format, JsonLines) and JSON not in self._block_schema().types

    def eager(self) -> FileSource:
        twin = copy.copy(self)
        twin._late_format = None
        return twin

    def load(self, block: int) -> pa.RecordBatch:
        if (format := self._late_format) is None:
            return self.decode(block)
        index, unit, _, _ = self._locate(block)
        layout, values = self._scans[index].layout, self._constants.of(index, self.schema.names)
        schema = constants.without(self.schema, values)
        records = self._read(index, lambda: format.records(self._holding(block, index), layout, unit, schema))
        return pa.RecordBatch.from_arrays([constants.in_json_lines(records, values) if values else records], ["record"])

    def decode(self, block: int) -> pa.RecordBatch:
        if not (values := self._constants.of(self._file_of(block), self.schema.names)):
            return self._decode_stored(block)
        stored = self._decode_stored(block) if len(values) < len(self.schema) else None
        return constants.in_batch(stored, values, self._block_schema(), int(self.block_rows[block]))

    def _decode_stored(self, block: int) -> pa.RecordBatch:
        index, unit, part, parts = self._locate(block)
        file, data, scan = self._files[index], self._unpacked[index], self._scans[index]
        batches = partial(self._batches, index, unit, data)

        def rows() -> pa.RecordBatch:
            if parts == 1:
                return slices.joined(list(self._batches(index, unit, self._holding(block, index))), file.name)
            if self._zero_copy[block]:  # a mapped giant, of which only this part need be touched
                whole = slices.joined(list(self._batches(index, unit, data, check=False)), file.name)
                validate(sliced := whole.slice(unit.rows * part // parts, self.block_rows[block]))
                return sliced
            if self._streams:
                run = range(block - part, block - part + parts)
                sliced = self._streams.take(block, run, lambda: slices.cut(batches(), unit.rows, parts, file.name))
                self._check_untouched(index)
                return sliced
            reader = scan.format, self._formats[index].provider, scan.transforms, scan.layout.digest
            key = file.url, file.stamp, reader, unit, parts, self._stored_schema(index).serialize().to_pybytes()
            return slices.read(key, batches, unit.rows, part, parts, file.name)

        return self._read(index, rows)

    def _read(self, index: int, action: Callable[[], Any]) -> Any:
        """Calls an action that reads one of the files."""
        if index in self._unchecked:
            self._check(index)
        with reading(self._files[index], self._scans[index].format):
            try:
                return action()
            except FileChanged:
                if not isinstance(data := self._unpacked[index], unpack.Unpacked):
                    raise
                discard(data.path)  # it may be the copy that is damaged
                return action()

    def _check(self, index: int) -> None:
        if self._scans[index].stamp != self._files[index].stamp:  # a saved catalog, made from another copy of the data
            self._scan_again(index)
        elif isinstance(cached := self._unpacked[index], unpack.Unpacked):
            cached.discard_if_damaged()
        self._unchecked.discard(index)

    def _scan_again(self, index: int) -> None:
        file, scan = self._files[index], self._scans[index]
        data = unpack.unpacked(file.for_scan(), scan.transforms)
        if layout_of(data, self._formats[index], self._options).digest != scan.layout.digest:
            raise FileChanged(" or ".join(each.name for each in (file, *file.sidecars.values())))

    def _check_untouched(self, index: int) -> None:
        """Binary blocks have no checksums, and tools that copy files can keep both the size and the time."""
        file = self._files[index]
        if file.was_replaced():
            raise FileChanged(file.name)
        if (touched := file.touched()) != self._touched.get(index, 0):
            self._scan_again(index)
            self._touched[index] = touched

    def _batches(self, index: int, unit: Unit, data: File, check: bool = True) -> Iterator[pa.RecordBatch]:
        format, schema, rows = self._formats[index], self._stored_schema(index), 0
        with reading(data, format.name):  # or the cache that a giant is decoded into would take the blame
            for batch in format.decode(data, self._scans[index].layout, unit, schema):
                batch = conform(batch, schema, data.name)
                if check and not format.is_text:
                    validate(batch)
                rows += batch.num_rows
                yield batch
        if not format.is_text:
            self._check_untouched(index)
        if rows != unit.rows:
            raise DataError(f"{data.name} gave {rows:,} rows where its scan found {unit.rows:,}.")

    def places(self, rows: Sequence[int]) -> list[Place]:
        if not len(rows):
            return []
        files, found = FileSource.pieces(self, np.array(rows, np.int64), False)  # in a cache too, its own files
        return [Place(files[file], row, line or None) for file, row, line in np.transpose(found.fields[:3]).tolist()]

    def pieces(self, rows: Ints, absolute: bool) -> Pieces:
        starts, files = offsets_of(self.block_rows), dict[str, int]()
        file, in_file, line = np.zeros((3, len(rows)), np.int64)
        for block, where in groups(starts.searchsorted(rows, "right") - 1):
            index = self._file_of(block)
            name = self._files[index].url if absolute else self._files[index].name
            file[where] = files.setdefault(name, len(files))
            in_file[where] = rows[where] - starts[self._first_block[self._first_unit[index]]]
            if not self._formats[index].is_text:  # it has no lines, so its scan need not be fetched
                continue
            _, unit, _, _ = self._locate(block)
            if lines := self._formats[index].lines(self._unpacked[index], self._scans[index].layout, unit):
                line[where] = np.array(lines)[rows[where] - starts[block]]
        return Pieces.whole(list(files), file, in_file, line)

    def urls(self) -> list[str]:
        return [file.url for file in self._files]

    def files(self) -> list[FileInfo]:
        catalog = self._catalog
        compressions = [unpack.compression(each.transforms) for each in catalog.types]
        counts = catalog.type_numbers.tolist(), catalog.file_rows().tolist(), np.diff(self.file_blocks()).tolist()
        return [
            FileInfo(file.name, catalog.types[number].format, compressions[number], file.size, rows, blocks, digest)
            for file, digest, number, rows, blocks in zip(self._files, catalog.digests, *counts, strict=True)
        ]

    def bad_records(self) -> Iterator[SkippedRecord]:
        for index in np.flatnonzero(self._catalog.bad_counts).tolist():
            for bad in self._scans[index].layout.bad_records:
                yield SkippedRecord(Place(self._files[index].name, bad.row, bad.line or None), bad.cause, bad.advice())

    def save_catalog(self, path: str | os.PathLike[str]) -> None:
        catalog_file.save(path, self._catalog, self._storage_options)


def _format_of(file_type: FileType) -> FileFormat:
    """A catalog that names an unknown format is refused before it comes here."""
    return cast(FileFormat, file_type.file_format())
