"""Rows: named columns, and the origin of every piece of every row."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from plait.errors import DataError
from plait.order.grouping import inverse
from plait.order.hashing import Ints
from plait.rows.arrays import is_stacked, varies
from plait.rows.buffers import is_list
from plait.rows.column import ArrowColumn, Column, NumpyColumn
from plait.rows.encoded import EncodedColumn
from plait.rows.files import FileColumn
from plait.rows.objects import UNTYPED, ObjectColumn
from plait.rows.origins import Origins
from plait.rows.ragged import RaggedArray
from plait.rows.spans import SpanColumn
from plait.rows.written import WrittenColumn, stored


class Rows:
    """All of its encoded columns are fields of one column of `records`, which moves once for all of them."""

    __slots__ = ("columns", "origins")

    def __init__(self, columns: dict[str, Column], origins: Origins) -> None:
        self.columns = columns
        self.origins = origins

    def __len__(self) -> int:
        return len(self.origins)

    @property
    def nbytes(self) -> int:
        distinct = {each.records if isinstance(each, EncodedColumn) else each: each for each in self.columns.values()}
        return sum(column.nbytes for column in distinct.values())

    def with_columns(self, added: Mapping[str, Column]) -> Rows:
        return Rows({**self.columns, **added}, self.origins)

    def take(self, rows: Ints) -> Rows:
        return self._changed(lambda column: column.take(rows), self.origins.take(rows))

    def slice(self, start: int, stop: int) -> Rows:
        stop = min(stop, len(self))
        if start == 0 and stop == len(self):
            return self
        return self._changed(lambda column: column.slice(start, stop), self.origins.slice(start, stop))

    def compact(self) -> Rows:
        """The same rows in memory of their own, so that they do not keep whole blocks alive."""
        return self._changed(lambda column: column.compact(), self.origins)

    def decoded(self, for_python: bool = False) -> Rows:
        """Without encoded columns. An op calls it before it looks at values, so that no record is decoded twice."""
        if not (encoded := self.encoded()):
            return self
        first = next(iter(encoded.values()))
        schema = pa.schema([(column.field, column.dtype) for column in encoded.values()])
        columns = first.decoder.decode(first.records, schema, for_python)
        return self.with_columns(dict(zip(encoded, columns, strict=True)))

    def lists(self) -> dict[str, list[Any]]:
        return {name: column.to_list() for name, column in self.decoded(for_python=True).columns.items()}

    def dicts(self) -> list[dict[str, Any]]:
        lists = self.lists()
        if not lists:
            return [{} for _ in range(len(self))]
        return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]

    def plain_dicts(self) -> list[dict[str, Any]]:
        """Like `dicts`, with lists in place of the NumPy arrays and tensors that a function returned."""
        objects = {
            name: _as_objects(column)
            for name, column in self.columns.items()
            if isinstance(column, ObjectColumn) or varies(column.dtype) or is_stacked(column.dtype)
        }
        return self.with_columns({name: ObjectColumn.of(each.plain()) for name, each in objects.items()}).dicts()

    def arrow(self, keep_text: bool = False) -> pa.Table:
        """With `keep_text`, objects that are known as they were written stay JSON text, as in a block."""
        arrays = []
        for name, column in self.decoded().columns.items():
            try:
                arrays.append(stored(column) if keep_text else column.arrow())
            except UNTYPED as error:
                raise DataError(f"The values of column {name!r} have no Arrow type: {error}") from error
        return pa.Table.from_arrays(arrays, names=list(self.columns))

    @staticmethod
    def concat(parts: Sequence[Rows]) -> Rows:
        """Joins rows that have the same columns. They stay encoded if all are encoded alike."""
        parts = [part for part in parts if len(part)]
        if len(parts) < 2:
            return parts[0] if parts else NO_ROWS
        encoded = [part.encoded() for part in parts]
        lazy: dict[str, Column] = {}
        if any(encoded):
            encodings = [{name: (c.decoder, c.field, c.dtype) for name, c in each.items()} for each in encoded]
            if encodings.count(encodings[0]) == len(parts):
                records = concat([next(iter(each.values())).records for each in encoded])
                lazy = {name: column.over(records) for name, column in encoded[0].items()}
            else:
                parts = [part.decoded() for part in parts]
        joined = {name: lazy.get(name) or concat([part.columns[name] for part in parts]) for name in parts[0].columns}
        return Rows(joined, Origins.concat([part.origins for part in parts]))

    @staticmethod
    def interleave(parts: Sequence[Rows], places: Sequence[Ints]) -> Rows:
        """Puts each part's rows at its places."""
        return Rows.concat(parts).take(inverse(np.concatenate(places)))

    def encoded(self) -> dict[str, EncodedColumn]:
        return {name: column for name, column in self.columns.items() if isinstance(column, EncodedColumn)}

    def _changed(self, change: Callable[[Column], Column], origins: Origins) -> Rows:
        columns: dict[str, Column] = {}
        records = None
        for name, column in self.columns.items():
            if isinstance(column, EncodedColumn):
                records = change(column.records) if records is None else records
                columns[name] = column.over(records)
            else:
                columns[name] = change(column)
        return Rows(columns, origins)


NO_ROWS = Rows({}, Origins.of(0, 0, np.empty(0, np.int64)))


def concat(parts: Sequence[Column]) -> Column:
    """Joins columns of any kinds. If their types differ, the result holds Python objects."""
    if arrays := [part.values for part in parts if isinstance(part, NumpyColumn)]:
        return NumpyColumn(np.concatenate(arrays))
    if any(isinstance(part, FileColumn) for part in parts):
        return FileColumn.concat(parts)
    if written := [part for part in parts if isinstance(part, WrittenColumn)]:
        return _concat_written(parts, written[0].dtype)
    lazy = [part for part in parts if isinstance(part, EncodedColumn)]
    if len(lazy) == len(parts) and len({(part.decoder, part.field) for part in lazy}) == 1:
        return lazy[0].over(concat([part.records for part in lazy]))
    known = [part.dtype for part in parts if part.dtype is not None]
    if known and known.count(known[0]) < len(known):  # lists that are all empty show no type
        known = [part.dtype for part in parts if part.dtype is not None and not _has_only_empty_lists(part)]
    dtype = known[0] if known and known.count(known[0]) == len(known) else None
    if dtype is not None and not any(isinstance(part, ObjectColumn) for part in parts):
        spans = [part.pieces for part in parts if isinstance(part, SpanColumn)]
        if len(spans) == len(parts):
            return SpanColumn(dtype, RaggedArray.concat(spans))
        with suppress(pa.ArrowInvalid):  # dictionaries whose joint size their index type cannot count
            return ArrowColumn(pa.concat_arrays([part.arrow() for part in parts]))
    objects = list(map(_as_objects, parts))
    joined = ObjectColumn(np.concatenate([part.values for part in objects]), dtype, all(part.stack for part in objects))
    if any(part.filled is not None for part in objects):
        joined.filled = np.concatenate(
            [np.full(len(part), frozenset(), object) if part.filled is None else part.filled for part in objects]
        )
    return joined


def _concat_written(parts: Sequence[Column], dtype: pa.DataType) -> Column:
    if any(part.dtype != dtype or isinstance(part, ObjectColumn) for part in parts):
        return concat(list(map(_as_objects, parts)))
    values = concat([part.values if isinstance(part, WrittenColumn) else part for part in parts])
    typed = [each for part in parts if (each := part.typed if isinstance(part, WrittenColumn) else part) is not None]
    return WrittenColumn(values, dtype, concat(typed) if len(typed) == len(parts) else None)


def _has_only_empty_lists(column: Column) -> bool:
    return isinstance(column, SpanColumn) and is_list(column.dtype) and not column.nbytes


def _as_objects(column: Column) -> ObjectColumn:
    if isinstance(column, ObjectColumn):
        return column
    stack = isinstance(column.dtype, pa.FixedSizeListType)
    return ObjectColumn.of(column.to_list(), column.dtype, stack, column.filled_keys())
