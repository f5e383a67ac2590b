"""Rows: named columns, and the origin of every piece of every row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from plait.errors import DataError, RowError
from plait.order.grouping import inverse
from plait.order.hashing import Ints
from plait.rows import columns
from plait.rows.columns import Column
from plait.rows.objects import UNTYPED, ObjectColumn
from plait.rows.ragged import RaggedArray

# An origin is these six numbers. START and STOP are a packed piece's tokens in its document, and -1 in a plain
# row. CUT is how many tokens the document lost to a chat template's max_length.
SOURCE, PASS, ROW, START, STOP, CUT = range(6)


def origins_of(source: int, passes: Ints | int, rows: Ints) -> RaggedArray:
    origins = np.full((len(rows), 6), -1)
    origins[:, SOURCE], origins[:, PASS], origins[:, ROW], origins[:, CUT] = source, passes, rows, 0
    return RaggedArray([origins])


class Rows:
    __slots__ = ("columns", "origins")

    def __init__(self, columns: dict[str, Column], origins: RaggedArray) -> None:
        self.columns = columns
        self.origins = origins

    def __len__(self) -> int:
        return len(self.origins)

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())

    def with_columns(self, added: Mapping[str, Column]) -> Rows:
        return Rows({**self.columns, **added}, self.origins)

    def with_cut(self, tokens: npt.ArrayLike) -> Rows:
        origins = self.origins.fields[0].copy()
        origins[:, CUT] += np.repeat(tokens, self.origins.counts())
        return Rows(self.columns, RaggedArray([origins], self.origins.bounds))

    def take(self, rows: Ints) -> Rows:
        return Rows({name: column.take(rows) for name, column in self.columns.items()}, self.origins.take(rows))

    def slice(self, start: int, stop: int) -> Rows:
        stop = min(stop, len(self))
        if start == 0 and stop == len(self):
            return self
        sliced = {name: column.slice(start, stop) for name, column in self.columns.items()}
        return Rows(sliced, self.origins.slice(start, stop))

    def lists(self) -> dict[str, list[Any]]:
        return {name: columns.to_list(column) for name, column in self.columns.items()}

    def records(self) -> list[dict[str, Any]]:
        lists = self.lists()
        if not lists:
            return [{} for _ in range(len(self))]
        return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]

    def plain_records(self) -> list[dict[str, Any]]:
        """Like `records`, with lists in place of the NumPy arrays and tensors that a function returned."""
        plain = {
            name: ObjectColumn.of(each.plain()) for name, each in self.columns.items() if isinstance(each, ObjectColumn)
        }
        return self.with_columns(plain).records()

    def arrow(self) -> pa.Table:
        arrays = []
        for name, column in self.columns.items():
            try:
                arrays.append(column.arrow())
            except UNTYPED as error:
                raise DataError(f"The values of column {name!r} have no Arrow type: {error}") from error
        return pa.Table.from_arrays(arrays, names=list(self.columns))

    @staticmethod
    def concat(parts: Sequence[Rows]) -> Rows:
        """Joins rows that have the same columns."""
        parts = [part for part in parts if len(part)]
        if len(parts) < 2:
            return parts[0] if parts else NO_ROWS
        joined = {name: columns.concat([part.columns[name] for part in parts]) for name in parts[0].columns}
        return Rows(joined, RaggedArray.concat([part.origins for part in parts]))

    @staticmethod
    def interleave(parts: Sequence[Rows], places: Sequence[Ints]) -> Rows:
        """Puts each part's rows at its places."""
        return Rows.concat(parts).take(inverse(np.concatenate(places)))


NO_ROWS = Rows({}, RaggedArray([np.empty((0, 6), np.int64)]))


class RecordReader:
    """Turns dicts into columns, and holds every dict to the keys of the first."""

    def __init__(self, what: str, stack: bool = False) -> None:
        self._what, self._stack = what, stack
        self._names: dict[str, None] | None = None

    def columns(self, records: Sequence[Any], before: Mapping[str, Column]) -> dict[str, Column]:
        for index, record in enumerate(records):
            if type(record) is not dict or self._names is None or record.keys() != self._names.keys():
                self.check(record, index)
        return self.from_lists({name: [record[name] for record in records] for name in self._names or ()}, before)

    def from_lists(self, lists: Mapping[str, Any], before: Mapping[str, Column]) -> dict[str, Column]:
        hints = {name: columns.type_of(column) for name, column in before.items()}
        return {name: ObjectColumn.of(lists[name], hints.get(name), self._stack) for name in self._names or ()}

    def check(self, record: Any, index: int) -> None:
        if not isinstance(record, Mapping):
            raise RowError(index, f"{self._what} gave {type(record).__name__}, not a dict.")
        if self._names is None:
            if not record or not all(isinstance(name, str) for name in record):
                raise RowError(index, f"{self._what} gave the keys {list(record)}; rows need strings as keys.")
            self._names = dict.fromkeys(record)
        if set(record) != set(self._names):
            raise RowError(
                index,
                f"{self._what} gave the keys {list(record)} here and {list(self._names)} before. "
                "Give every row the same keys, with None for a missing value.",
            )
