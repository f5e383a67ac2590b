"""Keeping the rows that pass a function or an Arrow expression."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from plait.core.context import Context
from plait.core.protocols import Cursors, Marks, Reader, Streaming, marks_of
from plait.core.step import StarvationGuard, Step, Traits, Transform
from plait.errors import ConfigError, RowError
from plait.order.hashing import Ints
from plait.rows.table import Rows
from plait.steps.filter.expression import Expression
from plait.steps.map import call_each, function_name

_MOST_ROWS = 16_384  # tested in one go


@dataclass(frozen=True, eq=False)
class Filter(Transform):
    test: Any  # a function, or a pyarrow.compute.Expression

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
            raise ConfigError(f"{self.explain()} does not fit the columns {list(known)}: {misfit}")

    @cached_property
    def _expression(self) -> Expression:
        return Expression(self.test)

    def derive(self) -> Traits:
        return replace(self.upstream.traits, size=None, indexed=False)

    def describe(self) -> str:
        return "filter" if callable(self.test) else f"filter({self._expression.text})"

    def explain(self) -> str:
        return f"filter({function_name(self.test) if callable(self.test) else self.test})"

    def shuffled(self, window: int | None) -> Step:
        return replace(self, upstream=self.upstream.shuffled(window))

    def bind(self, context: Context) -> Streaming:
        inner = context.timed_by(None)
        upstream = self.upstream.bind(inner).stream(inner)
        return upstream.behind(context, ["filtered_rows"], lambda up, lane, _, own: _Kept(self, context, up, lane, own))

    def kept(self, rows: Rows, context: Context) -> Ints:
        with context.locate_errors(rows):
            try:
                if callable(self.test):
                    return np.flatnonzero(call_each(lambda row: bool(self.test(row)), rows.records(), context))
                return self._expression.kept(rows)
            except RowError as error:
                raise RowError(error.index, f"{self.explain()} failed: {error.reason}") from error.__cause__


class _Kept(Reader):
    def __init__(self, step: Filter, context: Context, upstream: Reader, lane: int, own: Ints) -> None:
        super().__init__(np.concatenate([own, upstream.cursor]))
        self._step, self._context, self._upstream = step, context, upstream
        self._guard = StarvationGuard(step, context, lane)
        self._dropped = int(own[0])
        self._seen = self._kept = self._fruitless = 0

    def more(self, wanted: int) -> tuple[Rows, Marks] | None:
        rows, marks = self._upstream.read(min(_MOST_ROWS, wanted * (self._seen + 1) // (self._kept + 1)))
        if not len(rows):
            return None
        kept = self._step.kept(rows, self._context)
        cursors = np.column_stack([self._dropped + kept - np.arange(len(kept)), marks(kept)])
        self._seen += len(rows)
        self._kept += len(kept)
        self._dropped += len(rows) - len(kept)
        self._fruitless = 0 if len(kept) else self._fruitless + len(rows)
        self._guard.check(self._fruitless, rows)
        return rows.take(kept), marks_of(cursors)

    def at_end(self) -> Cursors:
        return np.concatenate([[self._dropped], self._upstream.cursor])
