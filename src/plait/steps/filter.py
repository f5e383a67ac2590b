"""Keeping the rows that pass a function or an Arrow expression."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from plait.errors import ConfigError, PlaitError, RowError
from plait.order.hashing import Ints
from plait.rows.buffers import to_arrow, to_numpy
from plait.rows.table import Rows
from plait.steps.map import call_each, function_name
from plait.steps.protocol import Cursors, Marks, Reader, Streaming, marks_of
from plait.steps.run import Run
from plait.steps.step import After, Patience, Step, Traits

_MOST_ROWS = 16_384  # tested in one go
_NUMBER = "\0row"  # a column name that no file has


@dataclass(frozen=True, eq=False)
class Filter(After):
    test: Any  # a function, or a pyarrow.compute.Expression

    def __post_init__(self) -> None:
        self.refuse_after_schedule()
        self.refuse_after_batches()
        if callable(self.test):
            return
        import pyarrow.compute

        if not isinstance(self.test, pyarrow.compute.Expression):
            raise ConfigError(f"filter takes a function or an Arrow expression, not {self.test!r}.")
        known = self.upstream.traits.columns
        if known and all(kind is not None for kind in known.values()):
            try:
                pa.Table.from_batches([], pa.schema(known)).filter(self.test)
            except pa.ArrowException as error:
                self.need_columns(re.findall(r"No match for FieldRef.Name\((.*?)\) in", str(error)))
                reason = str(error).partition("\n")[0]
                raise ConfigError(f"{self.explain()} does not fit the columns {list(known)}: {reason}") from error

    def derive(self) -> Traits:
        return replace(self.upstream.traits, size=None, indexed=False)

    def describe(self) -> str:
        return "filter" if callable(self.test) else f"filter({self.test})"

    def explain(self) -> str:
        return f"filter({function_name(self.test) if callable(self.test) else self.test})"

    def shuffled(self, window: int | None) -> Step:
        return replace(self, upstream=self.upstream.shuffled(window))

    def bind(self, run: Run) -> Streaming:
        inner = run.timed_by(None)
        upstream = self.upstream.bind(inner).stream(inner)
        return upstream.behind(run, ["filtered_rows"], lambda up, lane, _, own: _Kept(self, run, up, lane, own))

    def kept(self, rows: Rows, run: Run) -> Ints:
        if callable(self.test):
            with run.naming(rows):
                records = rows.records()
                try:
                    return np.flatnonzero(call_each(lambda row: bool(self.test(row)), records, run))
                except RowError as error:
                    raise RowError(error.index, f"{self.explain()} failed: {error.reason}") from error.__cause__
        table = rows.arrow().append_column(_NUMBER, to_arrow(np.arange(len(rows))))
        try:
            chunks = table.filter(self.test)[_NUMBER].chunks
        except pa.ArrowException as error:
            if len(rows) == 1:
                with run.naming(rows):
                    raise RowError(0, f"{self.explain()} failed: {error}") from error
            for half in (rows.slice(0, len(rows) // 2), rows.slice(len(rows) // 2, len(rows))):
                self.kept(half, run)  # finds the row at fault
            raise PlaitError(f"{self.explain()} failed: {error}") from error
        return np.sort(np.concatenate([np.empty(0, np.int64), *map(to_numpy, chunks)]))


class _Kept(Reader):
    def __init__(self, step: Filter, run: Run, upstream: Reader, lane: int, own: Ints) -> None:
        super().__init__(np.concatenate([own, upstream.cursor]))
        self._step, self._run, self._upstream = step, run, upstream
        self._patience = Patience(step, run, lane)
        self._dropped = int(own[0])
        self._seen = self._kept = self._fruitless = 0

    def more(self, wanted: int) -> tuple[Rows, Marks] | None:
        rows, marks = self._upstream.read(min(_MOST_ROWS, wanted * (self._seen + 1) // (self._kept + 1) + 1))
        if not len(rows):
            return None
        kept = self._step.kept(rows, self._run)
        cursors = np.column_stack([self._dropped + kept - np.arange(len(kept)), marks(kept)])
        self._seen += len(rows)
        self._kept += len(kept)
        self._dropped += len(rows) - len(kept)
        self._fruitless = 0 if len(kept) else self._fruitless + len(rows)
        self._patience.check(self._fruitless)
        return rows.take(kept), marks_of(cursors)

    def at_end(self) -> Cursors:
        return np.concatenate([[self._dropped], self._upstream.cursor])
