"""Rows that are in memory already, as a source."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from plait.rows.buffers import without_view_dictionaries
from plait.sources.base import Place, Source

_BLOCK_ROWS = 1000  # part of the order


class TableSource(Source):
    in_memory = True
    file_count = 0

    def __init__(self, table: pa.Table, name: str = "from_rows", texts: Mapping[str, pa.Array] | None = None) -> None:
        """`texts` has the JSON text of columns of objects, which blocks hold in their place."""
        for index, field in enumerate(table.schema):
            if (dtype := without_view_dictionaries(field.type)) != field.type:
                table = table.set_column(index, field.with_type(dtype), table.column(index).cast(dtype))
        self._table, self._texts, self.name, self.schema = table, texts or {}, name, table.schema
        self.block_rows = np.diff(np.append(np.arange(0, table.num_rows, _BLOCK_ROWS), table.num_rows))

    @cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        digest = xxhash.xxh3_64(self.name.encode())
        for name in sorted(self.schema.names):
            digest.update(name.encode())
            for block in range(len(self.block_rows)):
                for part in content(self._array(name, block)):
                    digest.update(part)
        return digest.hexdigest()

    def decode(self, block: int) -> pa.RecordBatch:
        arrays = [
            self._texts[name].slice(block * _BLOCK_ROWS, _BLOCK_ROWS)
            if name in self._texts
            else self._array(name, block)
            for name in self._table.column_names
        ]
        return pa.RecordBatch.from_arrays(arrays, self._table.column_names)

    def places(self, rows: Sequence[int]) -> list[Place]:
        return [Place(self.name, row) for row in rows]

    def select(self, columns: Sequence[str]) -> TableSource:
        return TableSource(self._table.select(list(columns)), self.name, self._texts)

    def _array(self, name: str, block: int) -> pa.Array:
        column = self._table[name].slice(block * _BLOCK_ROWS, _BLOCK_ROWS)
        return column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)


def content(array: pa.Array) -> Iterator[Any]:
    """Bytes that follow an array's values, and not how Arrow happens to lay them out or Python to print them."""
    dtype = array.type
    if isinstance(dtype, pa.BaseExtensionType) or pa.types.is_dictionary(dtype):
        yield from content(array.storage if isinstance(dtype, pa.BaseExtensionType) else array.dictionary_decode())
        return
    if pa.types.is_run_end_encoded(dtype) or pa.types.is_union(dtype):
        for each in array:
            yield from content(pa.nulls(1) if each.value is None else pa.repeat(each.value, 1))
        return
    if dtype in (pa.string(), pa.binary(), pa.string_view(), pa.binary_view(), pa.large_string()):
        array = array.cast(pa.large_binary())
    if pa.types.is_map(dtype):
        array = array.cast(pa.list_(pa.struct([dtype.key_field.with_name("key"), dtype.item_field.with_name("value")])))
    if array.null_count:
        yield bytes(array.is_null().to_pylist())
        array = array.drop_null()
    start, stop = array.offset, array.offset + len(array)
    if not len(array):
        return
    if array.type == pa.large_binary():
        offsets = np.frombuffer(array.buffers()[1], np.int64)[start : stop + 1]
        yield np.diff(offsets)
        yield memoryview(array.buffers()[2] or b"")[offsets[0] : offsets[-1]]
    elif pa.types.is_struct(dtype):
        # By name: some versions of Arrow sort a dict's keys, and others keep their order.
        for field, child in sorted(zip(dtype, array.flatten(), strict=True), key=lambda pair: pair[0].name):
            yield field.name.encode()
            yield from content(child)
    elif hasattr(array.type, "value_type"):  # any sort of list
        yield from content(array.value_lengths().cast(pa.int64()))
        yield from content(array.flatten())
    elif dtype == pa.bool_():
        yield from content(array.cast(pa.uint8()))
    else:
        yield memoryview(array.buffers()[1] or b"")[start * dtype.byte_width : stop * dtype.byte_width]
