"""Looking rows up by their keys.

7 matches "7", and it is an error if the other side has "007" instead. The other side's key column is left out. Its
index takes 12 bytes a row, and each machine's sorted table about 17 more.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from plait.errors import DataError, RowError
from plait.ops.join.side import Side
from plait.order.grouping import offsets_of, ranges
from plait.order.hashing import Ints
from plait.rows import ArrowColumn, Column, ObjectColumn, Rows, column_of
from plait.rows.buffers import is_list, to_arrow
from plait.rows.json_values import JSON, holds
from plait.rows.table import concat
from plait.rows.written import WrittenColumn
from plait.sources.keys import KeyTable, all_spelled, hashes, spelled

_GROUPS, _ROWS_A_GROUP = 8, 32  # of the rows that share a hash, so many are compared at a time
_KEYS_NAMED = 10  # in one error


@dataclass(frozen=True)
class Found:
    """The other side's rows for some keys."""

    rows: Rows
    places: Ints  # of each key's row among them, or -1
    lists: list[int | None] | None  # if any row has a list of keys: the length of each, and None for a single key

    def column(self, name: str) -> Column:
        column = self.rows.columns[name]
        if (self.places < 0).any():
            is_python = isinstance(column, ObjectColumn)
            column = concat([column, ObjectColumn.of([None]) if is_python else ArrowColumn(pa.nulls(1, column.dtype))])
        column = column.take(self.places % len(column))
        return column if self.lists is None else self._in_lists(column, self.lists)

    def _in_lists(self, column: Column, lists: list[int | None]) -> Column:
        single, dtype = np.array([count is None for count in lists]), list_of(column.dtype)
        sizes = np.array([count or 0 for count in lists])
        starts = offsets_of(sizes + single)[:-1]
        is_typed = is_list(dtype) and not isinstance(column, ObjectColumn | WrittenColumn)
        if is_typed and (self.places[starts[single]] < 0).all():  # a row without a list is then null
            offsets, items = to_arrow(offsets_of(sizes).astype(np.int32)), column.take(ranges(starts, sizes)).arrow()
            return column_of(pa.ListArray.from_arrays(offsets, items, mask=pa.array(single)))
        values = column.original() if isinstance(column, WrittenColumn) else column.to_list()
        pairs = zip(starts.tolist(), lists, strict=True)
        return ObjectColumn.of([values[at] if count is None else values[at : at + count] for at, count in pairs], dtype)


@dataclass(frozen=True)
class Lookup:
    ours: str  # the column with the keys that are looked up
    theirs: str
    allows_missing: bool
    table: KeyTable

    def found(self, column: Column, side: Side, has_lists: bool) -> Found:
        """Raises RowError. `has_lists` says that the column is known to hold lists, even if these rows are null."""
        values = [each.tolist() if hasattr(each, "tolist") else each for each in column.to_list()]
        lists: list[int | None] | None = None
        owners = np.arange(len(values))
        if has_lists or any(isinstance(each, list | tuple) for each in values):
            lists = [len(each) if isinstance(each, list | tuple) else None for each in values]
            owners = owners.repeat([1 if count is None else count for count in lists])
            values = [key for each in values for key in (each if isinstance(each, list | tuple) else [each])]
        keys = all_spelled(self.ours, values, owners)
        # A hash only says which rows may have a key. Without any, some row must show what the columns are.
        numbers = self.table.find(hashes(keys))
        rows = side.rows(numbers if len(numbers) else self._any_row())
        theirs = rows.columns[self.theirs].to_list()
        place_of = {spelled(value): at for at, value in enumerate(theirs)} | {None: -1}
        places = np.array([place_of.get(key, -1) for key in keys], np.int64)
        if len(missing := np.flatnonzero(places < 0)):
            self._refuse_other_spelling([(owners[at], values[at]) for at in missing], theirs, rows, side)
            if not self.allows_missing:
                row = int(owners[missing[0]])
                raise RowError(row, self._missing([values[at] for at in missing if owners[at] == row]))
        return Found(rows, places, lists)

    def _any_row(self) -> Ints:
        index = self.table.index
        block = int(np.flatnonzero(index.block_rows)[0])
        return np.array([index.source.block_rows[:block].sum() + index.load(block)["row"][0].as_py()])

    def _refuse_other_spelling(self, missing: list[tuple[int, Any]], theirs: list[Any], rows: Rows, side: Side) -> None:
        """Whether 7 means "007" cannot be known, and nulls must not hide the question."""
        padded = {(_digits(each), isinstance(each, str)): at for at, each in enumerate(theirs) if each is not None}
        for row, value in missing:
            if spelled(value) and (at := padded.get((_digits(value), not isinstance(value, str)))) is not None:
                raise RowError(
                    int(row),
                    f"{self.ours!r} is {value!r}, and {side.place(rows.origins.row[at])} has {theirs[at]!r}. A number "
                    "matches only its plain digits. If these are one key, give both sides one type with map.",
                )

    def _missing(self, values: list[Any]) -> str:
        keys = ", ".join(f"{each!r:.80}" for each in values[:_KEYS_NAMED]) + (", ..." if values[_KEYS_NAMED:] else "")
        return (
            f"{self.ours!r} has {keys}, which no row of {self.table.index.source.name} has as its {self.theirs!r}. "
            'Filter out such rows before the join, or pass missing="null".'
        )

    def refuse_repeats(self, side: Side, groups: list[Ints]) -> None:
        """Takes groups of the other side's rows, each with one hash."""
        groups = sorted(groups, key=lambda group: group[1])
        for start in range(0, len(groups), _GROUPS):
            # Were all rows of a very common key fetched, they might not fit in memory.
            numbers = np.sort(np.concatenate([group[:_ROWS_A_GROUP] for group in groups[start : start + _GROUPS]]))
            first: dict[bytes | None, int] = {}
            for number, value in zip(numbers.tolist(), side.rows(numbers).columns[self.theirs].to_list(), strict=True):
                if (earlier := first.setdefault(spelled(value), number)) != number:
                    raise DataError(
                        f"{side.place(earlier)} and {side.place(number)} both have {value!r:.80} as their "
                        f"{self.theirs!r}, and a join needs a unique key. Filter out one of them, or make a key from "
                        "several columns with map."
                    )


def _digits(key: Any) -> bytes:
    text = spelled(key) or b""
    return text.lstrip(b"0") or text[:1]


def list_of(dtype: pa.DataType | None) -> pa.DataType | None:
    """The type of a joined column, where each row has a list of keys."""
    return None if dtype is None else JSON if holds(dtype, pa.JsonType) else pa.list_(dtype)
