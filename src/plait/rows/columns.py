"""What can be done with a column, whichever of its three forms it has."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from plait.errors import RowError
from plait.order.grouping import sizes_of
from plait.order.hashing import Ints
from plait.rows.buffers import is_list, offsets_in, to_arrow
from plait.rows.objects import ObjectColumn
from plait.rows.ragged import RaggedArray
from plait.rows.spans import SpanColumn


class ArrowColumn:
    """An Arrow array, copied as it moves: numbers, nested values, and anything with nulls."""

    __slots__ = ("array", "type")

    def __init__(self, array: pa.Array) -> None:
        self.array = array
        self.type = array.type

    def __len__(self) -> int:
        return len(self.array)

    @property
    def nbytes(self) -> int:
        return int(self.array.get_total_buffer_size())

    def take(self, rows: Ints) -> ArrowColumn:
        try:
            return ArrowColumn(self.array.take(to_arrow(rows)))
        except pa.ArrowNotImplementedError:  # views and run-end encoding, at any depth
            return ArrowColumn(pa.concat_arrays([self.array[:0], *(self.array[i : i + 1] for i in rows.tolist())]))

    def slice(self, start: int, stop: int) -> ArrowColumn:
        return ArrowColumn(self.array[start:stop])

    def arrow(self) -> pa.Array:
        return self.array


Column: TypeAlias = SpanColumn | ArrowColumn | ObjectColumn


def column_of(array: pa.Array) -> Column:
    spans = SpanColumn.of(array)
    return ArrowColumn(array) if spans is None else spans


def type_of(column: Column) -> pa.DataType | None:
    return column.hint if isinstance(column, ObjectColumn) else column.type


def to_list(column: Column) -> list[Any]:
    values: list[Any] = column.values.tolist() if isinstance(column, ObjectColumn) else pylist(column.arrow())
    return values


def pylist(array: pa.Array, first_row: int = 0) -> list[Any]:
    """Parquet and Arrow values are not checked when read, since that would touch every byte."""
    try:
        values: list[Any] = array.to_pylist()
    except (ValueError, OverflowError) as error:
        if len(array) == 1:
            what = "its text is not UTF-8" if isinstance(error, UnicodeError) else f"Python has no such {array.type}"
            raise RowError(first_row, f"{what} ({error}).") from None
        half = len(array) // 2
        return pylist(array[:half], first_row) + pylist(array[half:], first_row + half)
    return values


def lengths_of(column: Column) -> Ints:
    """The length of each row's list, and -1 where it has none."""
    if isinstance(column, ObjectColumn):
        sized = (list, tuple, range)
        lengths = [len(v) if isinstance(v, sized) or getattr(v, "ndim", 0) > 0 else -1 for v in column.values]
        return np.array(lengths, np.int64)
    if not is_list(column.type):
        return np.full(len(column), -1)
    if isinstance(column, SpanColumn):
        return column.lengths()
    missing = column.array.is_null().to_pylist() if column.array.null_count else False
    return np.where(missing, -1, sizes_of(offsets_in(column.array)))


def concat(parts: Sequence[Column]) -> Column:
    known = [kind for part in parts if (kind := type_of(part)) is not None]
    if known and known.count(known[0]) < len(known):  # lists that are all empty show no type
        known = [kind for part in parts if not _is_hollow(part) and (kind := type_of(part)) is not None]
    kind = known[0] if known and known.count(known[0]) == len(known) else None
    if kind is not None and not any(isinstance(part, ObjectColumn) for part in parts):
        spans = [part.pieces for part in parts if isinstance(part, SpanColumn)]
        if len(spans) == len(parts):
            return SpanColumn(kind, RaggedArray.concat(spans))
        with suppress(pa.ArrowInvalid):  # dictionaries whose joint size their index type cannot count
            return ArrowColumn(pa.concat_arrays([part.arrow() for part in parts]))
    objects = [
        part if isinstance(part, ObjectColumn) else ObjectColumn.of(to_list(part), stack=_is_matrix(part.type))
        for part in parts
    ]
    return ObjectColumn(np.concatenate([part.values for part in objects]), kind, all(part.stack for part in objects))


def _is_hollow(column: Column) -> bool:
    return isinstance(column, SpanColumn) and is_list(column.type) and not column.nbytes


def _is_matrix(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.FixedSizeListType)
