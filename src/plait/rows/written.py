"""Nested values as they were written, beside their typed view.

One type for all rows changes objects: `3` becomes `3.0` if another row has a float there, keys take one order, and a
missing key looks like a null. Users get that view, but a chat template must not. So each row of a column of objects
refers to its original, which is not touched until `as_written` is called.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from plait.errors import RowError
from plait.order.hashing import Ints
from plait.rows.column import ArrowColumn, Column
from plait.rows.encoded import EncodedColumn
from plait.rows.json_values import holds, text_array, text_if_possible
from plait.rows.objects import ObjectColumn
from plait.rows.ragged import RaggedArray

# A block holds the JSON text of its column "x" in a further column, named TEXT_OF + "x". A row without one has a null.
TEXT_OF = "\0text of "


class WrittenColumn(Column):
    __slots__ = ("dtype", "originals", "typed")

    def __init__(self, typed: Column, originals: RaggedArray) -> None:
        self.typed, self.dtype = typed, typed.dtype
        self.originals = originals  # for each row, the column that has its original, and its place in that column

    @staticmethod
    def of(typed: Column, original: Column) -> WrittenColumn:
        """Looks like `typed`, and is written like `original` wherever that is not null."""
        return WrittenColumn(typed.bare(), originals_in(original))

    def __len__(self) -> int:
        return len(self.typed)

    @property
    def nbytes(self) -> int:
        return 2 * self.typed.nbytes

    def take(self, rows: Ints) -> Column:
        return WrittenColumn(self.typed.take(rows), self.originals.take(rows))

    def slice(self, start: int, stop: int) -> Column:
        return WrittenColumn(self.typed.slice(start, stop), self.originals.slice(start, stop))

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
        return WrittenColumn(self.typed.compact(), RaggedArray([columns, places]))

    def as_written(self) -> list[Any]:
        values: list[Any] = [None] * len(self)

        def fill(rows: list[int], column: Column) -> None:
            try:
                for row, value in zip(rows, column.as_written(), strict=True):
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
    if isinstance(column, WrittenColumn):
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
    return column if text < 0 else WrittenColumn.of(column, ArrowColumn(block.column(text)))


def has_originals(column: Column) -> bool:
    """Whether its values as written say more than its Python objects do."""
    if isinstance(column, EncodedColumn) and holds(column.dtype, pa.StructType):
        return True
    return isinstance(column, WrittenColumn) or holds(column.dtype, pa.JsonType)


def traced(results: Mapping[str, ObjectColumn], inputs: Mapping[str, Column]) -> dict[str, Column]:
    """What a function made of `inputs`. Whatever it has passed on unchanged keeps its original."""
    columns: dict[str, Column] = dict(results)
    if sources := {name: column for name, column in inputs.items() if has_originals(column)}:
        for name, result in results.items():
            if any(map(_is_nested, result.values)):
                own_first = [sources[each] for each in sorted(sources, key=name.__ne__)]
                columns[name] = WrittenColumn.of(result, Derived(result, own_first))
    return columns


@dataclass(eq=False, slots=True)
class Derived(Column):
    """The originals of Python objects that were made from `inputs`.

    Functions may change such objects in place, or run in another process. So they are matched by value, and late.
    """

    objects: ObjectColumn
    inputs: Sequence[Column]

    def __len__(self) -> int:
        return len(self.objects)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.inputs)

    def take(self, rows: Ints) -> Derived:
        return Derived(self.objects.take(rows), [each.take(rows) for each in self.inputs])

    def slice(self, start: int, stop: int) -> Derived:
        return self.take(np.arange(start, stop))

    def arrow(self) -> pa.Array:
        return self.objects.arrow()

    def compact(self) -> Derived:
        return Derived(self.objects, [each.compact() for each in self.inputs])

    def as_written(self) -> list[Any]:
        keep_nulls = isinstance(self.objects.dtype, pa.JsonType)
        pairs = zip(*(zip(each.to_list(), each.as_written(), strict=True) for each in self.inputs), strict=True)
        values = []
        for value, level in zip(self.objects.values, pairs, strict=True):
            known: dict[str, Any] = {}  # by repr, which tells 3 from 3.0 and one order of keys from another
            whole = repr(value)
            while level and whole not in known:
                nested = [(seen, written) for seen, written in level if isinstance(written, dict | list)]
                known = {repr(seen): written for seen, written in reversed(nested)} | known
                level = tuple(pair for seen, written in nested for pair in _children(seen, written))
            values.append(_restored(value, known if _is_nested(value) else {}, keep_nulls))
        return values


def _is_nested(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and bool(value) and isinstance(value[0], dict))


def _children(seen: Any, written: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(written, dict):
        return ((seen[key], each) for key, each in written.items() if key in seen)
    return zip(seen, written, strict=True)


def _restored(value: Any, known: Mapping[str, Any], keep_nulls: bool) -> Any:
    if not isinstance(value, dict | list):
        return value
    if (written := known.get(repr(value))) is not None:
        return written
    if isinstance(value, list):
        return [_restored(each, known, keep_nulls) for each in value]
    return {key: _restored(each, known, keep_nulls) for key, each in value.items() if keep_nulls or each is not None}
