"""Adding the columns of another dataset, row by row or by key.

A join gives one row for each row, so it is done late: a rank fetches the other side only for the rows that it serves.
By row, it goes by the rows' origins, which no shuffle, filter or map changes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace

import numpy as np

from plait.core import Columns, Context, Meaning, Op, RowWise, Traits
from plait.core.changes import Changes
from plait.errors import ConfigError, RowError
from plait.ops.join.lookup import Lookup, list_of
from plait.ops.join.side import Side, blocks_to_hold
from plait.ops.read import Read
from plait.order.hashing import Ints
from plait.rows import Column, ObjectColumn, Rows
from plait.rows.buffers import is_list
from plait.sources.keys import spelled

_ID = "id"  # rows that are paired by their places must agree in it, even under a prefix


@dataclass(frozen=True, eq=False)
class Join(RowWise):
    side: Op  # a Read, and then row-wise ops and filters
    prefix: str
    by: Lookup | int  # a number is added to a row's own in its source, to give that of its partner

    def __post_init__(self) -> None:
        if isinstance(self.by, Lookup):
            self.need_columns([self.by.ours])
        if self._has_lists():
            self._refuse_shared_lists(self.upstream.traits.columns or (), self.side.traits.columns or ())

    def sides(self) -> Sequence[Op]:
        return [self.side]

    def _has_lists(self) -> bool:
        return isinstance(self.by, Lookup) and is_list((self.upstream.traits.columns or {}).get(self.by.ours))

    def _names(self, theirs: Iterable[str]) -> dict[str, str]:
        """The other side's columns, by their names here. Its key would only repeat ours."""
        key = self.by.theirs if isinstance(self.by, Lookup) else None
        return {self.prefix + name: name for name in theirs if name != key}

    def _compared(self, ours: Iterable[str], theirs: Iterable[str]) -> list[tuple[str, str]]:
        """The columns that must agree: this side's, and the other's."""
        ours, theirs = list(ours), list(theirs)
        pairs = [(name, own) for name, own in self._names(theirs).items() if name in ours]
        checks_id = self.prefix and isinstance(self.by, int) and _ID in ours and _ID in theirs
        return [(_ID, _ID), *pairs] if checks_id else pairs

    def _refuse_shared_lists(self, ours: Iterable[str], theirs: Iterable[str]) -> None:
        if shared := self._compared(ours, theirs):
            raise ConfigError(
                f"{self.explain()} would make lists of {shared[0][0]!r}, which these rows have. {_RENAME}"
            )

    def columns(self) -> Columns | None:
        ours, theirs = self.upstream.traits.columns, self.side.traits.columns
        if ours is None or theirs is None:
            return None
        added = {name: theirs[own] for name, own in self._names(theirs).items() if name not in ours}
        if isinstance(self.by, Lookup) and (self._has_lists() or ours[self.by.ours] is None):
            added = {name: list_of(dtype) if self._has_lists() else None for name, dtype in added.items()}
        return {**ours, **added}

    def meaning(self) -> Meaning:
        ours, theirs = (op.traits.columns or () for op in (self.upstream, self.side))
        brings_tokens = "input_ids" in theirs and not (self.upstream.traits.meaning.maker or "input_ids" in ours)
        return (self.side if brings_tokens else self.upstream).traits.meaning.within(self.columns())

    def derive(self) -> Traits:
        traits = super().derive()
        return replace(traits, remote=traits.remote or self.side.traits.remote)

    def length_column(self) -> str | None:
        return self.upstream.traits.length_column

    def source_of(self, name: str) -> str | None:
        ours, theirs = self.upstream.traits.columns, self.side.traits.columns
        if ours is not None:
            return name if name in ours else None
        return name if theirs is not None and name not in self._names(theirs) else None

    def inputs(self) -> set[str] | None:
        """The columns of this side that it looks at, where that is known."""
        ours, theirs = self.upstream.traits.columns, self.side.traits.columns
        if ours is None or theirs is None:
            return None
        keys = [self.by.ours] if isinstance(self.by, Lookup) else []
        return {*keys, *(name for name, _ in self._compared(ours, theirs))}

    def project(self, names: Set[str]) -> Op:
        ours, theirs, inputs = self.upstream.traits.columns, self.side.traits.columns, self.inputs()
        if ours is None or theirs is None or inputs is None:
            return self
        wanted = {own for name, own in self._names(theirs).items() if name in names}
        wanted |= {own for _, own in self._compared(ours, theirs)}
        wanted |= {self.by.theirs} if isinstance(self.by, Lookup) else set()
        upstream = self.upstream.project((names & ours.keys()) | inputs)
        return replace(self, upstream=upstream, side=self.side.project(wanted)) if wanted else upstream

    def describe(self) -> str:
        read = self._read()
        side = " ".join(op.describe() for op in self.side.chain())
        how = (
            f"offset={self.by}"
            if isinstance(self.by, int)
            else f"{self._on()}, index {self.by.table.index.fingerprint}"
        )
        columns = "+".join(name + read.source.folder_columns.get(name, "") for name in read.source.schema.names)
        return f"join({read.data()}, columns={columns}, {side}, {how}{self._options()})"

    def explain(self) -> str:
        side = " ".join(op.explain() for op in self.side.chain())
        return f"join({side}, {'by row' if isinstance(self.by, int) else self._on()}{self._options()})"

    def _read(self) -> Read:
        read = self.side.chain()[0]
        assert isinstance(read, Read)
        return read

    def _on(self) -> str:
        assert isinstance(self.by, Lookup)
        return f"on={self.by.ours}={self.by.theirs}"

    def _options(self) -> str:
        missing = ", missing=null" if isinstance(self.by, Lookup) and self.by.allows_missing else ""
        return f", prefix={self.prefix}{missing}" if self.prefix else missing

    def change(self, context: Context) -> Callable[[Rows], Rows]:
        if isinstance(self.by, Lookup):
            return Changes([self._by_key(self.by, context)], context.runtime)  # a key may bring a large row
        return self._by_row(self.by, context)

    def _by_row(self, offset: int, context: Context) -> Callable[[Rows], Rows]:
        side = Side(self.side, context, blocks_to_hold(self.chain()[0], self._read().source, context))

        def join(rows: Rows) -> Rows:
            if not len(rows):
                return rows
            theirs = side.rows(numbers := rows.origins.row + offset)
            with context.locate_errors(rows):
                return self._joined(rows, theirs.columns, theirs.columns.__getitem__, side, numbers)

        return join

    def _by_key(self, lookup: Lookup, context: Context) -> Callable[[Rows], Rows]:
        side = Side(self.side, context, None)

        def join(rows: Rows) -> Rows:
            with context.locate_errors(rows):
                rows = rows.decoded()
                found = lookup.found(self.column(rows, lookup.ours), side, self._has_lists())
                if found.lists is not None:
                    self._refuse_shared_lists(rows.columns, found.rows.columns)
                numbers = np.where(found.places < 0, -1, found.rows.origins.row[found.places])
                return self._joined(rows, found.rows.columns, found.column, side, numbers)

        return join

    def _joined(
        self, rows: Rows, theirs: Iterable[str], column: Callable[[str], Column], side: Side, numbers: Ints
    ) -> Rows:
        """`numbers` has each row's partner, or -1. Raises RowError."""
        for name, own in self._compared(rows.columns, theirs):
            rows = rows.decoded()
            if found := _first_difference(rows.columns[name], column(own), numbers):
                row, ours, other = found
                raise RowError(
                    row,
                    f"{name!r} is {ours!r:.80} here, but {other!r:.80} in its partner, {side.place(numbers[row])}. "
                    f"Columns that both sides of a join have must agree. {self._advice(name)}",
                )
        return rows.with_columns(
            {name: column(own) for name, own in self._names(theirs).items() if name not in rows.columns}
        )

    def _advice(self, name: str) -> str:
        if isinstance(self.by, int) and name == _ID:
            return "If the rows are in another order, pass on=. If the ids are meant to differ, rename one side's."
        return _RENAME


def joins_behind(op: Op, name: str | None) -> Iterator[tuple[Join, bool]]:
    """The joins that may bring a column, and whether each is known to. Past a `map`, the column has no known name."""
    for each in reversed(op.chain()[1:]):
        later, name = name, name and each.source_of(name) if isinstance(each, RowWise) else name
        if isinstance(each, Join) and name is None:
            is_sure = later is not None and (each.upstream.traits.columns or each.side.traits.columns) is not None
            yield each, is_sure
            if is_sure:
                return
    for branch in op.chain()[0].branches().values():
        yield from joins_behind(branch, name)


_RENAME = "To keep both, pass prefix= or give the other side's a new name with rename_columns."


def _first_difference(ours: Column, theirs: Column, numbers: Ints) -> tuple[int, object, object] | None:
    """The first row with a partner whose values differ, and both values."""
    is_typed = not (isinstance(ours, ObjectColumn) or isinstance(theirs, ObjectColumn))
    if is_typed and ours.dtype == theirs.dtype and ours.arrow().equals(theirs.arrow()):
        return None
    values = (ObjectColumn.of(each.to_list()).plain() for each in (ours, theirs))
    pairs = enumerate(zip(*values, strict=True))
    return next(
        ((row, one, other) for row, (one, other) in pairs if numbers[row] >= 0 and not _agree(one, other)), None
    )


def _agree(one: object, other: object) -> bool:
    """As with keys, 7 agrees with "7". NaN agrees with itself."""
    try:
        return one == other or repr(one) == repr(other) or spelled(one) == spelled(other)
    except (TypeError, ValueError):
        return False
