"""A `Format` from outside plait: the whole file is one unit, decoded once and cut into blocks."""

from __future__ import annotations

from collections.abc import Iterator

import pyarrow as pa
import xxhash

from plait.errors import DataError, PlaitError
from plait.formats.base import Contents, FileFormat, FileLayout, Format, ScanOptions, Unit
from plait.formats.schema import unite


class PluginFormat(FileFormat):
    def __init__(self, format: Format) -> None:
        self.format, self.name = format, format.name
        self.origin = f"{type(format).__module__}.{type(format).__qualname__}"
        self.suffixes = tuple(suffix.lower() for suffix in format.suffixes)
        self.magic = tuple(format.magic)

    def scan(self, file: Contents, rules: ScanOptions) -> FileLayout:
        digest, rows, schemas = xxhash.xxh3_64(), 0, dict[bytes, str]()
        for chunk in file.chunks():
            digest.update(chunk)
        for batch in self._batches(file):
            rows += batch.num_rows
            schemas.setdefault(batch.schema.remove_metadata().serialize().to_pybytes(), file.name)
        schema = unite([(name, each) for each, name in schemas.items()], None)
        units = FileLayout.pack([Unit(rows, 0, file.size)])
        return FileLayout(digest.hexdigest(), units, schema.serialize().to_pybytes())

    def decode(self, file: Contents, layout: FileLayout, unit: Unit, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        return self._batches(file)

    def _batches(self, file: Contents) -> Iterator[pa.RecordBatch]:
        try:
            with file.open_buffered() as stream:
                for piece in self.format.read(stream):
                    if not isinstance(piece, pa.Table | pa.RecordBatch):
                        raise TypeError(f"read() must yield Arrow tables or batches, not {type(piece).__name__}")
                    yield from piece.to_batches() if isinstance(piece, pa.Table) else [piece]
        except PlaitError:
            raise
        except Exception as error:
            raise DataError(f"{file.name} cannot be read as {self.name}: {error!r}") from error
