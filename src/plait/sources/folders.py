"""A source of pictures or recordings, each in a file of its own. A rank reads only the files of the rows it serves.

Beside the fingerprint, a state holds the classes' numbers, and the sizes and 16 samples of each field that is read.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from plait.formats.ranges import read_each
from plait.formats.schema import batch_of
from plait.io.file import KIB, File
from plait.order.hashing import Ints
from plait.rows import ArrowColumn, Column, ObjectColumn, column_of
from plait.rows.buffers import is_list, to_arrow, to_numpy
from plait.rows.files import CELL
from plait.rows.written import as_type, stored
from plait.sources import catalog_file
from plait.sources.base import Fetcher, FileInfo, FileRows, Place, SkippedRecord, Source
from plait.sources.catalog import Catalog
from plait.sources.files import FileSource
from plait.sources.pieces import Pieces

# Part of the order. Folders are sorted by class, so a shuffle window of large blocks would hold few classes.
_BLOCK_ROWS = 16
_SAMPLED_FILES = 16  # part of the state format


@dataclass(frozen=True)
class Contents:
    """What a folder holds. The columns of `table` that are named in `media` hold numbers of files, or lists of them."""

    files: Sequence[File]
    paths: Sequence[str]  # of the files, within the folder, so that rows do not depend on where that lies
    table: pa.RecordBatch
    media: Sequence[str]
    metadata: FileSource | None = None  # row for row. Without it, row i is file i.

    def rows_by_file(self) -> tuple[Sequence[File], Ints | int]:
        """The files that hold its rows, and how many each has."""
        return (self.metadata._files, self.metadata._catalog.file_rows()) if self.metadata else (self.files, 1)

    def identity(self, number: int) -> str:
        """What a file is known by. Part of the state format."""
        return f"{self.paths[number]} {self.files[number].size};"


def _numbers_in(media: Iterable[pa.Array]) -> list[int]:
    """The numbers of the files that these columns name, column by column."""
    flat = (array.flatten() if is_list(array.type) else array for array in media)
    return [number for array in flat for number in array.to_pylist() if number is not None]


class FolderSource(Source):
    by_reference = True

    def __init__(self, name: str, contents: Contents, catalog: Catalog, storage_options: Mapping[str, Any]) -> None:
        """The catalog has the metadata files alone. Its format says what the other files are."""
        self.name, self._catalog, self._storage_options = name, catalog, storage_options
        self._contents, self._metadata, self._late = contents, contents.metadata, True
        files, table, self._kind = contents.files, contents.table, str(catalog.options.format)
        self._files = [*(self._metadata._files if self._metadata else ()), *files]
        self.schema = pa.schema(
            (each.name, (pa.list_(CELL) if is_list(each.type) else CELL) if each.name in contents.media else each.type)
            for each in map(self._declared, table.schema)
        )
        self.block_rows = np.diff(np.append(np.arange(0, len(table), _BLOCK_ROWS), len(table)))
        self.file_count, self.remote = len(files), any(file.remote for file in files)
        self.skipped = self._metadata.skipped if self._metadata else 0
        self.row_bytes = -(-sum(file.size for file in files) // max(1, len(table)))

        start = f"{self._kind} {self._metadata.fingerprint if self._metadata else ''};"
        self.fingerprint = self._digest(start + "".join(map(contents.identity, range(len(files)))), files)

    def _digest(self, text: str, files: Sequence[File]) -> str:
        """Of the text, and of samples of the files."""
        digest, sampled = xxhash.xxh3_64(text.encode()), files[:: len(files) // _SAMPLED_FILES + 1]
        for data in read_each(lambda file: file.read(file.size // 2, 4 * KIB), sampled, self.remote, 1):
            digest.update(data)
        return digest.hexdigest()

    def _declared(self, field: pa.Field) -> pa.Field:
        """The table holds the metadata's objects as JSON text."""
        schema = self._metadata.schema if self._metadata else pa.schema([])
        return schema.field(field.name) if field.name in schema.names else field

    def _rows_of(self, block: int) -> Ints:
        return np.arange(self.block_rows[block]) + block * _BLOCK_ROWS

    def decoder(self, threads: int) -> Fetcher | None:
        return Fetcher(self._fetch, self.row_bytes, threads) if self._late else None

    def eager(self) -> FolderSource:
        twin = copy.copy(self)
        twin._late = False
        return twin

    def prepare_load(self, block: int) -> bool:
        return self._late

    def load(self, block: int) -> pa.RecordBatch:
        """A record is a row's number. It is put in a list, since lists are gathered from many blocks in one go."""
        if not self._late:
            return self.decode(block)
        return pa.record_batch({"record": to_arrow(self._rows_of(block)[:, None])})

    def decode(self, block: int) -> pa.RecordBatch:
        columns = self._columns(rows := self._rows_of(block), self.schema, 1)
        arrays = [
            pa.array(column.to_list(), column.dtype) if isinstance(column, ObjectColumn) else stored(column)
            for column in columns
        ]
        return batch_of(
            arrays, pa.schema(zip(self.schema.names, (each.type for each in arrays), strict=True)), len(rows)
        )

    def _fetch(self, records: Column, schema: pa.Schema, threads: int) -> list[Column]:
        return self._columns(to_numpy(records.arrow().flatten()), schema, threads)

    def _columns(self, rows: Ints, schema: pa.Schema, threads: int) -> list[Column]:
        contents = self._contents
        arrays = {name: ArrowColumn(contents.table[name]).take(rows).array for name in schema.names}
        numbers = sorted(set(_numbers_in(array for name, array in arrays.items() if name in contents.media)))
        files = [contents.files[number] for number in numbers]
        read = read_each(lambda file: file.read(0, file.size), files, self.remote, threads)
        data = dict(zip(numbers, read, strict=True))

        def cell(number: Any) -> Any:
            if isinstance(number, list):
                return list(map(cell, number))
            return None if number is None else {"bytes": data[number], "path": contents.paths[number]}

        return [
            ObjectColumn.of(cell(array.to_pylist()), dtype)
            if name in contents.media
            else as_type(column_of(array), dtype)
            for (name, array), dtype in zip(arrays.items(), schema.types, strict=True)
        ]

    def places(self, rows: Sequence[int]) -> list[Place]:
        if self._metadata:
            return self._metadata.places(rows)
        return [Place(self._contents.files[row].name, 0) for row in rows]

    def pieces(self, rows: Ints, absolute: bool) -> Pieces:
        if self._metadata:
            return self._metadata.pieces(rows, absolute)
        files = [self._contents.files[row] for row in rows.tolist()]
        return Pieces.at([Place(file.url if absolute else file.name, 0) for file in files])

    def file_rows(self) -> Iterator[FileRows]:
        return self._metadata.file_rows() if self._metadata else super().file_rows()

    def files(self) -> list[FileInfo]:
        """A metadata file holds the rows, so its digest also covers the media files that it names."""
        contents, tables, first = self._contents, [], 0

        def digest(numbers: Iterable[int], of_table: str = "") -> str:
            return xxhash.xxh3_64_hexdigest("".join([of_table, *map(contents.identity, numbers)]).encode())

        for table in self._metadata.files() if self._metadata else ():
            named = _numbers_in(contents.table.select(contents.media).slice(first, table.rows).columns)
            tables.append(table._replace(digest=digest(named, table.digest)))
            first += table.rows
        return tables + [
            FileInfo(file.name, self._kind, None, file.size, 0 if tables else 1, 0, digest([number]))
            for number, file in enumerate(contents.files)
        ]

    def bad_records(self) -> Iterator[SkippedRecord]:
        return self._metadata.bad_records() if self._metadata else iter(())

    def save_catalog(self, path: str | os.PathLike[str]) -> None:
        catalog_file.save(path, self._catalog, self._storage_options)
