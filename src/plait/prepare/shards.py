"""Rows to blocks, and blocks to an Arrow file. The cuts follow the rows' values alone, so the bytes do too."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from plait.core import Context, Reader
from plait.errors import DataError, RowError, first_bad_row
from plait.formats.arrow import Arrow
from plait.formats.base import ScanOptions
from plait.formats.schema import conform
from plait.io.file import MIB
from plait.io.local import LocalFile
from plait.prepare.manifest import BLOCK, Shard, checksum
from plait.prepare.source import TEXT_OF, joint_schema
from plait.rows import ArrowColumn, Column, Origins, Rows
from plait.rows.buffers import is_list, offsets_in, with_leaves
from plait.rows.json_values import JSON, has_objects, json_array
from plait.rows.objects import UNTYPED

_BLOCK_BYTES, _BLOCK_ROWS = 4 * MIB, 4096
_SAMPLE_ROWS = 32  # that size the first block; each later one is sized by the one before
_FILE_BYTES = 128 * MIB  # a file is held in memory until its types are known
_TEXT = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def files_of(context: Context, reader: Reader, limit: int) -> Iterator[tuple[list[pa.RecordBatch], Origins]]:
    """A reader's next `limit` rows, as the blocks of one file after another, with their origins."""
    sample = reader.peek(min(_SAMPLE_ROWS, limit))
    rows_each, bytes_each = len(sample), _bytes_in(_block_of(context, sample))
    blocks, origins, size = [], [], 0
    while limit:
        count = min(limit, _BLOCK_ROWS, max(1, _BLOCK_BYTES * rows_each // max(1, bytes_each)))
        rows, _ = reader.read(count)
        limit = limit - count if len(rows) == count else 0
        if len(rows):
            blocks.append(_block_of(context, rows))
            rows_each, bytes_each = len(rows), _bytes_in(blocks[-1])
            origins.append(rows.origins)
            size += bytes_each
        if blocks and (size >= _FILE_BYTES or not limit):
            yield blocks, Origins.concat(origins)
            blocks, origins, size = [], [], 0


def schemas_of(blocks: Sequence[pa.RecordBatch]) -> tuple[pa.Schema, pa.Schema]:
    """The columns of these blocks' shard, and those of its file of texts."""
    fields = joint_schema([block.schema.serialize().to_pybytes() for block in blocks])
    texts = [field for field in fields if field.name.startswith(TEXT_OF)]
    return pa.schema([field for field in fields if not field.name.startswith(TEXT_OF)]), pa.schema(texts)


def write_shard(path: str, name: str, blocks: Sequence[pa.RecordBatch], schema: pa.Schema) -> Shard:
    with pa.OSFile(path, "wb") as sink, pa.ipc.new_file(sink, schema) as writer:
        for block in blocks:
            writer.write_batch(conform(block, schema, name))
    file = LocalFile(path, os.stat(path))
    layout = Arrow().scan(file, ScanOptions())
    units = layout.table()[:, :3].tolist()
    table = np.array([(rows, checksum(file.map(offset, length)), length) for rows, offset, length in units], BLOCK)
    return Shard(name, file.size, layout.digest, layout.schema or b"", units[0][1] if units else 0, table.tobytes())


def plain_type(dtype: pa.DataType) -> pa.DataType:
    """Without dictionaries and views, whose bytes depend on the rows around them."""
    views = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}
    return with_leaves(
        dtype, lambda leaf: plain_type(leaf.value_type) if pa.types.is_dictionary(leaf) else views.get(leaf.id, leaf)
    )


def _block_of(context: Context, rows: Rows) -> pa.RecordBatch:
    try:
        table = (rows := rows.decoded()).arrow()
    except DataError as error:
        first, _ = first_bad_row(len(rows), lambda count: rows.slice(0, count).arrow()) or (0, error)
        with context.locate_errors(rows):
            raise RowError(first, f"cannot be cached. {error}") from None
    arrays = [column.chunk(0) for column in table.columns]
    plain = [array if (dtype := plain_type(array.type)) == array.type else array.cast(dtype) for array in arrays]
    columns = dict(zip(table.column_names, plain, strict=True))
    with context.locate_errors(rows):
        texts = {TEXT_OF + name: _text_of(each, columns[name]) for name, each in rows.columns.items()}
    return pa.RecordBatch.from_pydict(columns | {name: text for name, text in texts.items() if text is not None})


def _text_of(column: Column, stored: pa.Array) -> pa.Array | None:
    """A column's objects as they were written, if that may say more than the array that is stored for them."""
    if isinstance(column, ArrowColumn):
        return None
    from_structs = (filled := column.filled_keys()) is not None and any(filled)
    if not (has_objects(stored.type) or (stored.type == JSON and from_structs)):
        return None
    with suppress(*UNTYPED):
        text = json_array(column.original())
        # Structs that a function has only passed on stay structs, and so keep their nulls.
        if text.null_count < len(text) and not (from_structs and text == json_array(ArrowColumn(stored).original())):
            return text
    return None


def _bytes_in(block: pa.RecordBatch) -> int:
    """Texts do not count, so that a shard is the same with or without them."""
    return sum(weight(block.column(name)) for name in block.schema.names if not name.startswith(TEXT_OF))


def weight(array: pa.Array) -> int:
    """About its bytes. `nbytes` differs with how an array was made, and between versions of Arrow."""
    dtype = array.type
    if isinstance(array, pa.ExtensionArray):
        return weight(array.storage)
    if pa.types.is_struct(dtype):
        return sum(map(weight, array.flatten()))
    if dtype in _TEXT or is_list(dtype) or pa.types.is_map(dtype):
        start, stop = offsets_in(array)[[0, -1]].tolist()
        return int(stop - start if dtype in _TEXT else weight(array.values[start:stop]))
    fixed = pa.types.is_primitive(dtype) or pa.types.is_fixed_size_binary(dtype)
    return len(array) * int(-(-dtype.bit_width // 8) if fixed and dtype != pa.null() else 8)
