"""Keeping the rows that pass a function or an Arrow expression."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from plait.core import (
    Context,
    Marks,
    Op,
    OpReader,
    Reader,
    Shuffling,
    StarvationGuard,
    Streaming,
    Traits,
    Transform,
    marks_with,
)
from plait.core.changes import Change
from plait.core.references import values_of, without_measure
from plait.errors import ConfigError, RowError
from plait.ops.calls import call_each, function_name
from plait.ops.filter.expression import Expression
from plait.ops.global_random import RandomWatch
from plait.order.hashing import Ints
from plait.rows import Rows
from plait.rows.files import file_columns

_MOST_ROWS, _MOST_BYTES = 16_384, 64 * 2**20  # tested in one go
_COMPACT_BELOW = 2 / 3  # the share of rows kept


class _Cursor(NamedTuple):
    filtered_rows: int


@dataclass(frozen=True, eq=False)
class Filter(Transform):
    test: Any  # a function, or a pyarrow.compute.Expression
    measure: str | None = None  # a plan sets it, if references have this filter's verdicts

    def __post_init__(self) -> None:
        self.refuse_after_schedule()
        self.refuse_after_batches()
        if callable(self.test):
            return
        import pyarrow.compute

        if not isinstance(self.test, pyarrow.compute.Expression):
            raise ConfigError(f"filter takes a function or an Arrow expression, not {self.test!r}.")
        self.need_columns(self._expression.columns)
        known = self.upstream.traits.columns
        if known and self.upstream.traits.typed and (misfit := self._expression.misfit(pa.schema(known))):
            advice = self._expression.advice(pa.schema(known))
            raise ConfigError(f"{self.explain()} does not fit the columns {list(known)}: {misfit}{advice}")

    @cached_property
    def _expression(self) -> Expression:
        return Expression(self.test)

    @cached_property
    def _watch(self) -> RandomWatch:
        return RandomWatch(self.explain())

    def _passes(self, row: dict[str, Any]) -> bool:
        return bool(self._watch.call(self.test, row) if self._watch.watching else self.test(row))

    @property
    def planned(self) -> bool:
        return self.measure is not None

    def derive(self) -> Traits:
        return replace(self.upstream.traits, size=None, indexed=False)

    def describe(self) -> str:
        return "filter" if callable(self.test) else f"filter({self._expression.text})"

    def explain(self) -> str:
        return f"filter({function_name(self.test) if callable(self.test) else self.test})"

    def shuffled(self, how: Shuffling) -> Op:
        return replace(self, upstream=self.upstream.shuffled(how))

    def bind(self, context: Context) -> Streaming:
        inner = context.timed_by(None).looking_at(self.measure)
        upstream = self.upstream.bind(inner).then(Rows.decoded).stream(inner)
        return upstream.behind(context, _Cursor, lambda reader, own, lane, _: _Kept(reader, own, self, context, lane))

    def change(self, context: Context) -> Change:
        """For rows that need no cursor."""
        return lambda rows: (rows := rows.decoded()).take(self.kept(rows, context))

    def kept(self, rows: Rows, context: Context) -> Ints:
        with context.locate_errors(rows):
            try:
                if callable(self.test):
                    unread = {name: each.on_demand() for name, each in file_columns(rows.columns).items()}
                    return np.flatnonzero(call_each(self._passes, rows.with_columns(unread).dicts(), context))
                return self._expression.kept(rows)
            except RowError as error:
                raise RowError(error.index, f"{self.explain()} failed: {error.reason}") from error.__cause__


class _Kept(OpReader):
    def __init__(self, upstream: Reader, own: _Cursor, op: Filter, context: Context, lane: int) -> None:
        super().__init__(upstream, own)
        self._op, self._context, self._guard = op, context, StarvationGuard(op, context, lane)
        self._seen = self._kept = self._wasted = 0
        self._most = _MOST_ROWS

    def more(self, wanted: int) -> tuple[Rows, Marks] | None:
        rows, upstream = self.upstream.read(min(self._most, wanted * (self._seen + 1) // (self._kept + 1)))
        if not len(rows):
            return None
        self._most = min(_MOST_ROWS, 1 + len(rows) * _MOST_BYTES // max(1, rows.nbytes))
        if self._op.measure is None:
            kept = self._op.kept(rows, self._context)
        else:
            kept, rows = np.flatnonzero(values_of(rows, self._op.measure)), without_measure(self._op.measure, rows)
        marks = marks_with([self.own.filtered_rows + kept - np.arange(len(kept))], upstream(kept))
        self.own = _Cursor(self.own.filtered_rows + len(rows) - len(kept))
        self._seen += len(rows)
        self._kept += len(kept)
        self._wasted = 0 if len(kept) else self._wasted + len(rows)
        self._guard.check(self._wasted, rows)
        # A kept row would hold its whole block, dropped rows and all, for as long as a later op buffers it.
        sparse = self._kept < _COMPACT_BELOW * self._seen
        return rows.take(kept).compact() if sparse else rows.take(kept), marks
