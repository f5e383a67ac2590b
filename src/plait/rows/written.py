"""Columns of JSON objects, which reach Python as they were written.

One type for all rows changes objects: `3` becomes `3.0` if another row has a float there, keys take one order, and a
missing key looks like a null. So only Arrow gets that type: the schema, expressions, and batches that are tables.

A column of objects is a table within the table, so a key that one lacks is None, as a missing column is. Objects in
lists, such as messages and calls, get nothing added.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from plait.order.hashing import Ints
from plait.rows.column import Column, FilledKeys
from plait.rows.json_values import JSON, has_objects, json_array


@dataclass(eq=False, slots=True)
class WrittenColumn(Column):
    values: Column  # JSON text, lines that hold it, or Python objects
    dtype: pa.DataType
    typed: Column | None = None  # the same values in `dtype`, if a parser has made them on its way

    def __len__(self) -> int:
        return len(self.values)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes if self.typed is None else 2 * self.typed.nbytes

    def take(self, rows: Ints) -> Column:
        return WrittenColumn(self.values.take(rows), self.dtype, self.typed and self.typed.take(rows))

    def slice(self, start: int, stop: int) -> Column:
        return WrittenColumn(self.values.slice(start, stop), self.dtype, self.typed and self.typed.slice(start, stop))

    def arrow(self) -> pa.Array:
        if self.typed is not None:
            return self.typed.arrow()
        values = self.values.to_list()
        return json_array(values) if self.dtype == JSON else pa.array(values, self.dtype)

    def to_list(self) -> list[Any]:
        return _filled(self.values.to_list(), self.dtype)

    def original(self) -> list[Any]:
        return self.values.original()

    def filled_keys(self) -> FilledKeys | None:
        filled = self.values.filled_keys()
        if pa.types.is_struct(self.dtype):
            for row, keys in _missing(self.values.to_list(), self.dtype):
                filled = np.full(len(self), frozenset(), object) if filled is None else filled
                filled[row] |= keys
        return filled

    def compact(self) -> Column:
        return WrittenColumn(self.values.compact(), self.dtype, self.typed)


def _filled(values: list[Any], dtype: pa.DataType) -> list[Any]:
    """With None for each key of a struct that an object lacks. Objects that change are copied."""
    if not pa.types.is_struct(dtype):
        return values
    names = dtype.names
    values = [
        each if each is None or len(each) == len(names) else {**each, **{key: None for key in names if key not in each}}
        for each in values
    ]
    for field in filter(lambda field: pa.types.is_struct(field.type), dtype):
        inner = [each and each[field.name] for each in values]
        pairs = zip(values, inner, _filled(inner, field.type), strict=True)
        values = [each if old is new else {**each, field.name: new} for each, old, new in pairs]
    return values


def _missing(values: list[Any], dtype: pa.StructType) -> Iterator[tuple[int, frozenset[str]]]:
    """The rows that `_filled` adds keys to, and those keys."""
    names = frozenset(dtype.names)
    for row, each in enumerate(values):
        if each is not None and len(each) < len(names):
            yield row, names.difference(each)
    for field in filter(lambda field: pa.types.is_struct(field.type), dtype):
        yield from _missing([each.get(field.name) if each else None for each in values], field.type)


def unchanged(column: Column, widened: Column) -> Column:
    """A column in a wider type, with the objects that it had. A struct may only gain fields, which are then null."""
    if isinstance(column, WrittenColumn):
        return WrittenColumn(column.values, widened.dtype, widened)
    if has_objects(column.dtype) and not _only_adds_fields(column.dtype, widened.dtype):
        return WrittenColumn(column, widened.dtype, widened)
    return widened


def _only_adds_fields(old: pa.DataType, new: pa.DataType) -> bool:
    if pa.types.is_struct(old):
        kept = [field for field in new if field.name in old.names]
        return [field.name for field in kept] == old.names and all(
            _only_adds_fields(old.field(field.name).type, field.type) for field in kept
        )
    if old.num_fields:
        return _only_adds_fields(old.field(0).type, new.field(0).type)
    return not pa.types.is_integer(old) or pa.types.is_integer(new)


def stored(column: Column) -> pa.Array:
    """The array that a block holds for a column."""
    if not isinstance(column, WrittenColumn):
        return column.arrow()
    return column.values.arrow() if column.values.dtype == JSON else json_array(column.original())


def as_type(column: Column, dtype: pa.DataType) -> Column:
    """A block's column under its type in the schema. Blocks hold objects as JSON text wherever they have that."""
    return WrittenColumn(column, dtype) if column.dtype != dtype and has_objects(dtype) else column
