"""Parquet: a unit is a row group."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import pyarrow as pa

from plait.errors import DataError
from plait.formats.base import MIB, Codec, Contents, Layout, Rules, Unit, is_giant

MAGIC = b"PAR1"


class Parquet(Codec):
    name = "parquet"
    suffixes = (".parquet", ".pq", ".parq")
    magic = (MAGIC, b"PARE")

    def scan(self, file: Contents, rules: Rules) -> Layout:
        tail = file.tail()
        length = int.from_bytes(tail[-8:-4], "little") + 8
        if tail.endswith(b"PARE"):
            raise DataError(f"{file.name} is an encrypted Parquet file. Decrypt it first.")
        if not tail.endswith(MAGIC) or length > file.size - len(MAGIC):
            raise DataError(f"{file.name} has no Parquet footer, so it is probably cut short. Copy it again.")
        footer = tail[-length:] if length <= len(tail) else file.read(file.size - length, length)
        reader = _reader(pa.BufferReader(MAGIC + footer))
        groups = map(reader.metadata.row_group, range(reader.num_row_groups))
        units = [Unit(group.num_rows, index, group.total_byte_size) for index, group in enumerate(groups)]
        schema = reader.schema_arrow.remove_metadata().serialize().to_pybytes()
        return Layout(file.sampled_digest(footer), Layout.pack(units), schema, details={"footer": length})

    def decode(
        self, file: Contents, layout: Layout, unit: Unit, schema: pa.Schema
    ) -> Iterator[pa.RecordBatch]:
        metadata, owners = _footer(file, layout.details["footer"])
        names = set(schema.names)
        leaves = [leaf for leaf, owner in enumerate(owners) if owner in names]
        if is_giant(unit.rows, unit.length):
            with file.open() as stream:
                reader = _reader(stream, metadata=metadata, buffer_size=4 * MIB)
                rows = max(1, min(8_192, unit.rows * 8 * MIB // max(unit.length, 1)))
                yield from reader.iter_batches(rows, [unit.offset], leaves, use_threads=False)
        else:
            group = metadata.row_group(unit.offset)
            with file.open([_range(group.column(leaf)) for leaf in leaves]) as stream:
                table = _reader(stream, metadata=metadata).read_row_group(
                    unit.offset, leaves, use_threads=False
                )
            yield from table.to_batches()


def _reader(stream: Any, **options: Any) -> Any:
    """The reader inside ParquetFile. It picks columns by number, where a dot in a name is ambiguous."""
    from pyarrow.parquet import ParquetFile

    return ParquetFile(stream, pre_buffer=False, page_checksum_verification=True, **options).reader


@lru_cache(maxsize=128)
def _footer(file: Contents, length: int) -> tuple[Any, list[str]]:
    """The file's metadata, and the column that each of its leaves belongs to."""
    reader = _reader(pa.BufferReader(MAGIC + file.read(file.size - length, length)))
    return reader.metadata, [path[0] for path in reader.column_paths]


def _range(chunk: Any) -> tuple[int, int]:
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    return start, chunk.total_compressed_size
