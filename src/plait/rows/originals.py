"""Nested values as they were written, beside their typed view.

One type for all rows changes objects: `3` becomes `3.0` if another row has a float there, keys take one order, and a
missing key looks like a null. Users get that view, but a chat template must not. So each row of a column of objects
refers to its original, which is not touched until `original` is called.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from plait.errors import RowError
from plait.order.hashing import Ints
from plait.rows.column import ArrowColumn, Column
from plait.rows.json_values import holds, text_array, text_if_possible
from plait.rows.objects import ObjectColumn
from plait.rows.ragged import RaggedArray

# A block holds the JSON text of its column "x" in a further column, named TEXT_OF + "x". A row without one has a null.
TEXT_OF = "\x1ftext of "


class ColumnWithOriginals(Column):
    __slots__ = ("dtype", "originals", "typed")

    def __init__(self, typed: Column, originals: RaggedArray) -> None:
        self.typed, self.dtype = typed, typed.dtype
        self.originals = originals  # for each row, the column that has its original, and its place in that column

    @staticmethod
    def of(typed: Column, original: Column) -> ColumnWithOriginals:
        """Looks like `typed`, and is written like `original` wherever that is not null."""
        return ColumnWithOriginals(typed.bare(), originals_in(original))

    def __len__(self) -> int:
        return len(self.typed)

    @property
    def nbytes(self) -> int:
        return 2 * self.typed.nbytes

    def take(self, rows: Ints) -> Column:
        return ColumnWithOriginals(self.typed.take(rows), self.originals.take(rows))

    def slice(self, start: int, stop: int) -> Column:
        return ColumnWithOriginals(self.typed.slice(start, stop), self.originals.slice(start, stop))

    def arrow(self) -> pa.Array:
        return self.typed.arrow()

    def to_list(self) -> list[Any]:
        return self.typed.to_list()

    def lengths(self) -> Ints:
        return self.typed.lengths()

    def bare(self) -> Column:
        return self.typed

    def compact(self) -> Column:
        columns, places = np.empty(len(self), object), np.empty(len(self), np.int64)
        for rows, original in self._groups():
            columns[rows], places[rows] = originals_in(original.compact()).fields
        return ColumnWithOriginals(self.typed.compact(), RaggedArray([columns, places]))

    def original(self) -> list[Any]:
        values: list[Any] = [None] * len(self)

        def fill(rows: list[int], column: Column) -> None:
            try:
                for row, value in zip(rows, column.original(), strict=True):
                    values[row] = value
            except RowError as error:
                raise RowError(rows[error.index], error.reason) from None

        for rows, original in self._groups():
            fill(rows, original)
        if missing := [row for row, value in enumerate(values) if value is None]:
            fill(missing, self.typed.take(np.array(missing)))
        return values

    def _groups(self) -> Iterator[tuple[list[int], Column]]:
        """The rows whose originals lie in one column, and those originals."""
        (columns, places), groups = self.originals.fields, defaultdict(list)
        for row, column in enumerate(columns):
            groups[column].append(row)
        return ((rows, column.take(places[rows])) for column, rows in groups.items())


def originals_in(column: Column) -> RaggedArray:
    if isinstance(column, ColumnWithOriginals):
        return column.originals
    columns = np.empty(len(column), object)
    columns.fill(column)
    return RaggedArray([columns, np.arange(len(column))])


def texts_of(columns: Mapping[str, Iterable[Any]]) -> dict[str, pa.Array]:
    """The further columns of a block whose values are written like these. One that JSON cannot hold has no text."""
    texts = {TEXT_OF + name: list(map(text_if_possible, values)) for name, values in columns.items()}
    return {name: text_array(each) for name, each in texts.items() if any(each)}


def column_in(block: pa.RecordBatch, name: str) -> Column:
    """A block's column, with its JSON text if the block has that."""
    column, text = ArrowColumn(block.column(name)), block.schema.get_field_index(TEXT_OF + name)
    return column if text < 0 else ColumnWithOriginals.of(column, ArrowColumn(block.column(text)))


def has_originals(column: Column) -> bool:
    """Whether its values as written may differ from the Python objects that it gives."""
    if isinstance(column, ColumnWithOriginals):
        return True
    return not isinstance(column, ObjectColumn) and holds(column.dtype, pa.StructType)
