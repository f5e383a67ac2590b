"""A finished cache as a source. Its manifest stands in for a scan."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from plait.errors import DataError
from plait.formats.arrow import Arrow
from plait.formats.base import FileLayout, ScanOptions, Unit
from plait.formats.schema import conform, read_schema, unite, validate
from plait.io.file import File
from plait.io.remote import REQUESTS
from plait.order.grouping import groups, offsets_of
from plait.order.hashing import Ints
from plait.prepare import places
from plait.prepare.folder import Entries, Folder
from plait.prepare.manifest import BLOCK, FORMAT, Manifest, Shard, checksum, damaged
from plait.rows import ArrowColumn
from plait.rows.arrays import joint_array_type
from plait.rows.buffers import is_list
from plait.rows.json_values import JSON, json_array
from plait.runtime.executor import parallel_map
from plait.sources.base import FileRows
from plait.sources.catalog import LENGTH, OFFSET, ROWS, Catalog, FileType, Scan
from plait.sources.files import FileSource
from plait.sources.pieces import Pieces
from plait.sources.scanning import reading

TEXT_OF = "\x1ftext of "  # and a column's name, in a shard's file of texts
_REPAIR = "The cache() or `plait prepare` that made it will write it again."
_REORDERS = re.compile(r" (shuffle|shuffle_buffer|group_by_length)\(")
_PLAIN = {"compressed": False, "dictionaries": False}


class CacheSource(FileSource):
    def __init__(self, folder: Folder, manifest: Manifest, entries: Entries) -> None:
        if lost := [file.name for shard in manifest.shards for file in shard.files if not _is_whole(file, entries)]:
            what = "has changed size" if lost[0] in entries else "is missing"
            raise DataError(f"{folder.path}/{lost[0]} {what}. {_REPAIR}")
        shards = self.shards = manifest.shards
        if manifest.format < FORMAT:
            _compare_with_files(folder, shards, entries)
        files = [file for shard in shards if (file := entries[shard.name])]
        blocks = np.frombuffer(b"".join([shard.blocks for shard in shards]), BLOCK)
        catalog, schema = _catalog_of(shards, files, blocks), joint_schema([shard.schema for shard in shards])
        super().__init__(folder.path, files, catalog, None, folder.options)
        self.schema, self.packed, self._checksums = schema, manifest.packed, blocks["checksum"].copy()
        self.losses, self.skipped = manifest.losses, manifest.losses.get("bad_records", 0)
        self.meaning = manifest.restored_meaning()
        self.listed = any(" load_files(" in each for each in manifest.made_from.values())
        self.shuffled = any(map(_REORDERS.search, manifest.made_from.values()))
        self._verified: set[int] = set()
        self._folder, self._first_row = folder, offsets_of(catalog.file_rows())
        self._texts = [shard.texts and entries[shard.texts.name] for shard in shards]

    def is_zero_copy(self, block: int) -> bool:
        return block in self._verified and super().is_zero_copy(block)  # the first read computes a checksum

    def decode(self, block: int) -> pa.RecordBatch:
        index, unit, part, parts = self._locate(block)  # a record batch of huge rows may have been cut into parts
        file, schema = self._files[index], self.shards[index].schema
        data, number = file.map(unit.offset, unit.length), self._first_block.searchsorted(block - part)
        rows = self._batch(block, file, data, self._checksums[number], schema)
        if rows.num_rows != unit.rows:
            raise damaged(self._folder, f"it miscounts the rows of {self.shards[index].name}")
        texts, beside, stored = self.shards[index].texts, self._texts[index], self.schema
        if texts and beside and any(TEXT_OF + name in read_schema(texts.schema).names for name in stored.names):
            blocks = np.frombuffer(texts.blocks, BLOCK)[: number - self._first_unit[index] + 1]
            data = beside.map(texts.start + int(blocks["length"][:-1].sum()), int(blocks["length"][-1]))
            with reading(beside, "arrow"):
                validate(rows)
                rows = _with_texts(rows, self._batch(block, beside, data, blocks["checksum"][-1], texts.schema))
            written = {field.name for field in rows.schema if field.type == JSON}
            stored = pa.schema(field.with_type(JSON) if field.name in written else field for field in stored)
        self._verified.add(block)
        with reading(file, "arrow"):
            rows = rows.slice(unit.rows * part // parts, self.block_rows[block])
            validate(rows := conform(rows, stored, file.name))
        return rows

    def _batch(self, block: int, file: File, data: Any, expected: int, schema: bytes | None) -> pa.RecordBatch:
        if (self.remote or block not in self._verified) and checksum(data) != expected:
            raise DataError(f"{file.name} is damaged. Delete it. {_REPAIR}")
        with reading(file, "arrow"):
            return pa.ipc.read_record_batch(data, read_schema(schema))

    def shard_checksums(self) -> list[int]:
        """One for all the bytes of each shard. The fingerprint covers only samples of them."""
        return [xxhash.xxh3_64_intdigest(b"".join(file.blocks for file in shard.files)) for shard in self.shards]

    def pieces(self, rows: Ints, absolute: bool) -> Pieces:
        def in_shard(part: tuple[int, Ints]) -> Pieces:
            index, where = part
            stored = places.load(self._folder, self.shards[index])
            return self._untraced(rows[where]) if stored is None else stored.take(rows[where] - self._first_row[index])

        parts = groups(self._first_row.searchsorted(rows, "right") - 1)
        found = list(parallel_map(in_shard, parts, REQUESTS if self.remote else 1))
        return Pieces.interleave(found, [where for _, where in parts])

    def file_rows(self) -> Iterator[FileRows]:
        yield from super().file_rows()
        found = parallel_map(partial(places.load, self._folder), self.shards, REQUESTS if self.remote else 1)
        for stored, first in zip(found, self._first_row.tolist(), strict=False):
            if stored is not None:
                (files, rows, *_), counts = stored.rows.fields, stored.rows.counts()
                owners = first + np.arange(len(counts)).repeat(counts)
                yield from (FileRows(stored.files[file], rows[at], owners[at]) for file, at in groups(files))

    def _untraced(self, rows: Ints) -> Pieces:
        """The rows of a shard without a side file stand for themselves."""
        return super().pieces(rows, absolute=True)


def _with_texts(rows: pa.RecordBatch, texts: pa.RecordBatch) -> pa.RecordBatch:
    """The texts in place of their columns. A row may have no text, and so may a whole block."""
    validate(texts)
    for name, text in zip(texts.schema.names, texts.columns, strict=True):
        index = rows.schema.get_field_index(name := name.removeprefix(TEXT_OF))
        if text.null_count == len(text):
            continue
        if text.null_count > rows.column(index).null_count:
            pairs = zip(ArrowColumn(text).to_list(), ArrowColumn(rows.column(index)).original(), strict=True)
            text = json_array(typed if written is None else written for written, typed in pairs)
        rows = rows.set_column(index, name, text)
    return rows


@dataclass(frozen=True)
class _ShardScans:
    """What a scan of each shard would find. It is worked out from the manifest when it is asked for."""

    shards: list[Shard]
    files: list[File]

    def __getitem__(self, index: int) -> Scan:
        shard, file = self.shards[index], self.files[index]
        blocks = np.frombuffer(shard.blocks, BLOCK)
        units = np.zeros((len(blocks), len(Unit._fields)), "<i8")
        units[:, ROWS], units[:, LENGTH] = blocks["rows"], blocks["length"]
        units[:, OFFSET] = shard.start + offsets_of(blocks["length"])[:-1]
        layout = FileLayout(shard.digest, units.tobytes(), shard.schema, details=_PLAIN)
        return Scan(file.url, file.size, file.stamp, "arrow", [], layout)

    def __iter__(self) -> Iterator[Scan]:
        return map(self.__getitem__, range(len(self.shards)))


def _compare_with_files(folder: Folder, shards: list[Shard], entries: Entries) -> None:
    """Formats 1 and 2 have no checksum. Blocks are checked as they are read, and each schema here, on one shard."""
    for shard in {file.schema: file for each in shards for file in each.files}.values():
        file = entries[shard.name]
        assert file is not None
        with reading(file, "arrow"):
            layout, agrees = Arrow().scan(file.for_scan(), ScanOptions()), False
        with suppress(Exception):  # Arrow raises all kinds for a damaged schema
            agrees = read_schema(shard.schema).equals(read_schema(layout.schema), check_metadata=True)
        if not agrees or (layout.digest, int(layout.table()[:, ROWS].sum())) != (shard.digest, shard.rows):
            raise damaged(folder, f"or else {shard.name} is, since they disagree")


def _catalog_of(shards: list[Shard], files: list[File], blocks: npt.NDArray[Any]) -> Catalog:
    """As `Catalog.of` would give it, without making a scan for every shard. `blocks` are those of all shards."""
    distinct: dict[tuple[bytes, bool], int] = {}
    numbers = [distinct.setdefault((shard.schema, bool(shard.blocks)), len(distinct)) for shard in shards]
    return Catalog(
        options=ScanOptions(),
        types=[
            FileType("arrow", "built-in", [], schema, has_rows=full, is_zero_copy=full) for schema, full in distinct
        ],
        names=[file.url for file in files],
        digests=[shard.digest for shard in shards],
        sizes=np.array([shard.size for shard in shards], np.int64),
        type_numbers=np.array(numbers, np.int64),
        bad_counts=np.zeros(len(shards), np.int64),
        unit_counts=np.array([len(shard.blocks) for shard in shards], np.int64) // BLOCK.itemsize,
        unit_rows=blocks["rows"].copy(),
        unit_lengths=blocks["length"].copy(),
        sidecars={},
        scans=_ShardScans(shards, files),
    )


class StagedDocuments(CacheSource):
    """The first stage of packing. Its shards are deleted in the end, so no side file may name them."""

    def _untraced(self, rows: Ints) -> Pieces:
        raise places.UnknownPlaces


def describe_losses(losses: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in losses.items())


def broken(shards: list[Shard], entries: Entries) -> list[Shard]:
    return [shard for shard in shards if not all(_is_whole(file, entries) for file in shard.files)]


def _is_whole(file: Shard, entries: Entries) -> bool:
    return getattr(entries.get(file.name), "size", None) == file.size


def joint_schema(serialized: list[bytes]) -> pa.Schema:
    """The types that hold the rows of all these schemas. Lists of one fixed length keep it."""
    distinct = list(dict.fromkeys(serialized))
    message = "These rows cannot be cached. {cause} Give each column one type."
    joint = unite([("some rows", each) for each in distinct], None, message)
    fields = [field for each in distinct for field in read_schema(each)]
    return pa.schema(
        (new.name, _fixed(new.type, {old.type for old in fields if old.name == new.name})) for new in joint
    )


def _fixed(joint: pa.DataType, dtypes: set[pa.DataType]) -> pa.DataType:
    dtypes -= {pa.null()}
    if (arrays := joint_array_type(dtypes)) is not None:  # the shapes within a block may agree by chance
        return arrays
    lengths = {getattr(dtype, "list_size", None) for dtype in dtypes}
    if len(dtypes) < 2 or len(lengths) > 1 or None in lengths or not is_list(joint):
        return dtypes.pop() if len(dtypes) == 1 else joint
    return pa.list_(_fixed(joint.value_type, {dtype.value_type for dtype in dtypes}), *lengths)
