"""Parsing JSON lines that a scan has found good: a whole block, or only the lines that a rank serves."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from operator import attrgetter
from typing import Any

import jiter
import msgspec
import numpy as np
import pyarrow as pa

from plait.formats.records import BOM
from plait.io.file import MIB
from plait.rows import Column, ObjectColumn, SpanColumn, column_of
from plait.rows.buffers import numpy_dtype, to_arrow
from plait.rows.encoded import EncodedColumn
from plait.rows.json_values import JSON, has_objects, text_array
from plait.rows.spans import Copier
from plait.rows.table import concat
from plait.rows.written import WrittenColumn
from plait.runtime.executor import parallel_map

_RAW_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw] | list[dict[str, msgspec.Raw]])


@dataclass(frozen=True)
class JsonDecoder:
    threads: int

    def nbytes(self, records: Column) -> int:
        return records.nbytes

    def decode(self, records: Column, schema: pa.Schema, for_python: bool) -> list[Column]:
        assert isinstance(records, SpanColumn)
        if for_python and set(schema.types) == {pa.string()}:
            with suppress(ValueError):  # jiter refuses a byte-order mark, and values that are nested 200 deep
                # It makes Python strings in one pass, where Arrow takes two.
                rows, names = map(jiter.from_json, map(bytes, records.views())), schema.names
                values = [row.get(name) for row in rows for name in names]
                return [ObjectColumn.of(values[index :: len(names)], pa.string()) for index in range(len(names))]
        lines = Copier(records)
        if for_python and _is_faster_in_python(schema):
            with suppress(ValueError):  # msgspec refuses NaN, and some characters in a name
                parsed = _parser(Any, *schema.names).decode_lines(lines.flat(0, len(records))[0].data)
                return [_column(list(_field(parsed, index)), dtype) for index, dtype in enumerate(schema.types)]

        def parse(piece: tuple[int, int]) -> pa.Table:
            return parse_lines(lines.flat(*piece)[0].data, schema)

        tables = list(parallel_map(parse, list(pairwise(lines.cuts(MIB))), self.threads))
        columns = [concat([column_of(table.column(i).chunk(0)) for table in tables]) for i in range(len(schema))]
        return [
            WrittenColumn(EncodedColumn(records, self, name, JSON), column.dtype, column)
            if has_objects(column.dtype)
            else column
            for name, column in zip(schema.names, columns, strict=True)
        ]


def _is_faster_in_python(schema: pa.Schema) -> bool:
    """Objects need Python's parser in any case, so it may as well make the single values beside them."""
    nested = [dtype for dtype in schema.types if dtype != pa.string() and not numpy_dtype(dtype)]
    return bool(nested) and all(dtype == JSON or has_objects(dtype) for dtype in nested)


def _column(values: list[Any], dtype: pa.DataType) -> Column:
    if numbers := numpy_dtype(dtype):
        return column_of(pa.array(values, dtype) if None in values else to_arrow(np.array(values, numbers)))
    return ObjectColumn.of(values, dtype) if dtype == pa.string() else WrittenColumn(ObjectColumn.of(values), dtype)


def trimmed(data: bytes, names: list[str]) -> bytes:
    """The lines with only these fields, each as it was written, if the first line shows that this halves them."""
    with suppress(ValueError):  # msgspec refuses NaN, and some characters in a name
        parser, first = _parser(msgspec.Raw, *names), data[: data.index(b"\n")]
        if 2 * len(msgspec.json.encode(parser.decode(first))) < len(first):
            return msgspec.json.Encoder().encode_lines(parser.decode_lines(data))
    return data


@lru_cache(64)
def _parser(kind: Any, *names: str) -> msgspec.json.Decoder[Any]:
    """It skips all but these fields, which it gives as `msgspec.Raw` or as `Any` value."""
    renamed = {f"_{index}": name for index, name in enumerate(names)}
    fields = [(field, kind, None if kind is Any else msgspec.Raw(b"null")) for field in renamed]
    return msgspec.json.Decoder(msgspec.defstruct("Row", fields, rename=renamed, gc=False))


def _field(rows: list[Any], index: int) -> Iterable[Any]:
    return map(attrgetter(f"_{index}"), rows)


def parse_lines(data: bytes | memoryview, schema: pa.Schema) -> pa.Table:
    """Arrow reads -0 as a float with a sign. So does the fallback, or the value would depend on the lines around it."""
    if JSON in schema.types:
        return with_texts(_raw_lines(data, schema), schema, lambda rest: parse_lines(data, rest))
    try:
        return read_with_arrow(data, schema)
    except pa.ArrowException:  # it refuses NaN, repeated keys and a byte-order mark
        text = bytes(data)
        integer = (lambda digits: -0.0 if digits == "-0" else int(digits)) if b"-0" in text else None
        lines = (line.removeprefix(BOM) for line in text.split(b"\n") if line)
        return from_python([json.loads(line, parse_int=integer) for line in lines], schema)


def _raw_lines(data: bytes | memoryview, schema: pa.Schema) -> Callable[[str], Iterable[Any]]:
    """A function that gives each line's text of a field."""
    names = [field.name for field in schema if field.type == JSON]
    try:
        rows = _parser(msgspec.Raw, *names).decode_lines(data)
        return lambda name: _field(rows, names.index(name))
    except ValueError:
        dicts = [raw_fields(line.removeprefix(BOM)) for line in bytes(data).split(b"\n") if line]
        return lambda name: (row.get(name, b"null") for row in dicts)


def raw_fields(document: bytes) -> Any:
    """An object, or a list of objects, with the text of each field in place of its value."""

    def dumped(row: dict[str, Any]) -> dict[str, bytes]:
        return {key: json.dumps(value, ensure_ascii=False).encode() for key, value in row.items()}

    try:
        return _RAW_FIELDS.decode(document)
    except msgspec.DecodeError:  # it refuses NaN
        parsed = json.loads(document)
        return dumped(parsed) if isinstance(parsed, dict) else list(map(dumped, parsed))


def with_texts(
    texts: Callable[[str], Iterable[Any]], schema: pa.Schema, parse: Callable[[pa.Schema], pa.Table]
) -> pa.Table:
    """A table whose JSON columns have these texts. The other columns come from `parse`."""
    rest = pa.schema([field for field in schema if field.type != JSON])
    parsed = parse(rest) if rest.names else {}

    def column(name: str) -> pa.Array:
        return text_array([None if len(text) == 4 and bytes(text) == b"null" else text for text in texts(name)])

    columns = [column(each.name) if each.type == JSON else parsed[each.name] for each in schema]
    return pa.Table.from_arrays(columns, schema=schema)


def read_with_arrow(data: bytes | memoryview, schema: pa.Schema | None = None) -> pa.Table:
    from pyarrow import json as arrow_json

    table = arrow_json.read_json(
        pa.BufferReader(data),
        arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1),
        arrow_json.ParseOptions(schema, unexpected_field_behavior="infer" if schema is None else "ignore"),
    )
    table.validate()  # some versions miscount the items of lists that start with a null
    return table


def from_python(rows: list[dict[str, Any]], schema: pa.Schema) -> pa.Table:
    return pa.Table.from_batches([pa.RecordBatch.from_struct_array(pa.array(rows, pa.struct(schema)))])
