"""A `Format` as a `FileFormat`: the whole file is one unit, decoded once and cut into blocks."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from plait.errors import DataError, PlaitError
from plait.formats.base import FileFormat, FileLayout, Format, ScanOptions, Unit
from plait.formats.ranges import full_digest
from plait.formats.schema import unite
from plait.io.file import MIB, File, FileStream


class PluginFormat(FileFormat):
    sliced_units = "all"
    provider = "Format"

    def __init__(self, format: Format) -> None:
        self.format, self.name, self.suffixes, self.magic = format, format.name, format.suffixes, format.magic
        self.option_names = format.option_names

    def scan(self, file: File, options: ScanOptions) -> FileLayout:
        digest, rows, schemas = full_digest(file), 0, dict[bytes, str]()
        for batch in self._batches(file, options.format_options):
            rows += batch.num_rows
            schemas.setdefault(batch.schema.remove_metadata().serialize().to_pybytes(), file.name)
        schema = unite([(name, each) for each, name in schemas.items()], None)
        units = FileLayout.pack([Unit(rows, 0, file.size)])
        return FileLayout(digest, units, schema.serialize().to_pybytes())

    def decode(self, file: File, layout: FileLayout, unit: Unit, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        return self._batches(file, layout.format_options)

    def _batches(self, file: File, options: Mapping[str, Any]) -> Iterator[pa.RecordBatch]:
        try:
            with io.BufferedReader(FileStream(file), MIB) as stream:
                for piece in self.format.read(stream, **options):
                    if not isinstance(piece, pa.Table | pa.RecordBatch):
                        raise TypeError(f"read() must yield Arrow tables or batches, not {type(piece).__name__}")
                    yield from piece.to_batches() if isinstance(piece, pa.Table) else [piece]
        except PlaitError:
            raise
        except Exception as error:
            raise DataError(f"{file.name} cannot be read as {self.name}: {error!r}") from error
