"""From the dicts that users' functions and iterables give to columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any

from plait.errors import RowError
from plait.rows.column import Column
from plait.rows.objects import ObjectColumn


class DictReader:
    """Holds every dict to the keys of the first. Lanes can share one."""

    def __init__(self, what: str, stack: bool = False) -> None:
        self._what, self._stack = what, stack
        self._firsts: list[dict[str, None]] = []  # lanes that start together each add their keys; the first counts

    def columns(self, dicts: Sequence[Any], before: Mapping[str, Column]) -> dict[str, Column]:
        """`before` are the columns that went into the function. Their types are restored where the values fit."""
        self.check(dicts[0], 0)
        names = self._firsts[0].keys()
        for index, row in enumerate(dicts):
            if type(row) is not dict or row.keys() != names:
                self.check(row, index)
        return self.from_lists({name: [row[name] for row in dicts] for name in names}, before)

    def from_lists(self, lists: Mapping[str, Any], before: Mapping[str, Column]) -> dict[str, Column]:
        hints = {name: column.dtype for name, column in before.items()}
        # The function may have put any of its input's objects into any column.
        filled = [keys for column in before.values() if (keys := column.filled_keys()) is not None]
        columns = {name: ObjectColumn.of(lists[name], hints.get(name), self._stack) for name in self._firsts[0]}
        if filled:
            joint = reduce(or_, filled)
            for column in columns.values():
                column.filled = None if {dict, list}.isdisjoint(map(type, column.values)) else joint
        return dict(columns)

    def check(self, row: Any, index: int) -> None:
        if not isinstance(row, Mapping):
            raise RowError(index, f"{self._what} gave {type(row).__name__}, not a dict.")
        if not self._firsts:
            if not row or not all(isinstance(name, str) for name in row):
                raise RowError(index, f"{self._what} gave the keys {list(row)}; rows need strings as keys.")
            self._firsts.append(dict.fromkeys(row))
        if set(row) != set(self._firsts[0]):
            raise RowError(
                index,
                f"{self._what} gave the keys {list(row)} here and {list(self._firsts[0])} before. "
                "Give every row the same keys, with None for a missing value.",
            )
