"""The ops of a pipeline once it has an index: `Read` gives only the kept rows, and the filters have nothing to do."""

from __future__ import annotations

from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from plait.core import Columns, Context, Op, RowWise, Transform
from plait.errors import RowError
from plait.io.atomic import discard
from plait.ops.filter import Filter
from plait.ops.read import Read, reads_in
from plait.order.grouping import distinct
from plait.order.hashing import Ints
from plait.rows import Rows
from plait.sources.extent import Extent
from plait.sources.index import RowIndex

_CHANGED = "An operation before this point has changed, or gives other results each time."


def with_index(op: Op, index: RowIndex) -> Index:
    """Takes a source with its row-wise ops and filters, and the index that was made from them."""
    read, *rest = op.chain()
    assert isinstance(read, Read)
    made_from, op = op, replace(read, index=index, start=0, stop=index.rows)
    for each in rest:
        assert isinstance(each, Transform)
        if isinstance(each, Filter):
            op = Filtered(op, each)
        elif not isinstance(each, Index):  # this index takes the place of an earlier one
            op = replace(each, upstream=op)
    return Index(op, index, made_from)


@dataclass(frozen=True, eq=False)
class Filtered(RowWise):
    """Stands for a filter whose verdicts are in the index."""

    filter: Filter
    is_checked: bool = False  # it asks the filter again about each row that is served

    def columns(self) -> Columns | None:
        return self.upstream.traits.columns

    def source_of(self, name: str) -> str | None:
        return name

    def describe(self) -> str:
        return self.filter.describe()

    def explain(self) -> str:
        return self.filter.explain()

    def project(self, names: Set[str]) -> Op:
        return self if self.is_checked else replace(self, upstream=self.upstream.project(names))

    def change(self, context: Context) -> Callable[[Rows], Rows]:
        def check(rows: Rows) -> Rows:
            if len(kept := self.filter.kept(rows := rows.decoded(), context)) < len(rows):
                cause = f"{self.explain()} rejects this row, but kept it when it was measured."
                with context.locate_errors(rows):
                    raise RowError(int(np.delete(np.arange(len(rows)), kept)[0]), f"{cause} {_forget(self)}")
            return rows

        return check if self.is_checked else lambda rows: rows


@dataclass(frozen=True, eq=False)
class Index(RowWise):
    """Where `index()` was called. It checks that the rows are as long as the index says."""

    index: RowIndex
    made_from: Op | None  # the pipeline that index() was called on, for `plait verify`; None if a loader measured it
    tokens: str | None = "input_ids"  # the column that the index's lengths are those of, here

    def columns(self) -> Columns | None:
        return self.upstream.traits.columns

    def length_column(self) -> str | None:
        return None if self.index.block_tokens is None else self.tokens

    def source_of(self, name: str) -> str | None:
        return name

    def describe(self) -> str:
        return "index"

    def losses(self) -> dict[str, int]:
        return {"filtered_rows": self.index.filtered_rows}

    def project(self, names: Set[str]) -> Op:
        return replace(self, upstream=self.upstream.project(names if self.tokens is None else names | {self.tokens}))

    @cached_property
    def _extent(self) -> Extent:
        return Extent(self.index.source, self.index, 0, self.index.rows)

    def change(self, context: Context) -> Callable[[Rows], Rows]:
        if (name := self.length_column()) is None:
            return lambda rows: rows
        extent = self._extent

        def check(rows: Rows) -> Rows:
            rows, numbers = rows.decoded(), rows.origins.row
            blocks = distinct(extent.starts.searchsorted(numbers, "right") - 1)[0].tolist()
            loaded = [(block, context.runtime.blocks.open(self.index, block).rows()) for block in blocks]
            kept = np.concatenate([extent.rows(*each) for each in loaded])
            lengths = np.concatenate([extent.lengths_in(*each) for each in loaded])
            check_lengths(self, rows, name, lengths[kept.searchsorted(numbers)], context)
            return rows

        return check


def check_lengths(op: Transform, rows: Rows, name: str, expected: Ints, context: Context) -> None:
    """Refuses rows whose lengths are not those that were planned with."""
    lengths = op.column(rows, name).lengths()
    if not len(wrong := np.flatnonzero(lengths != expected)):
        return
    row = int(wrong[0])
    index = next((each for each in op.chain() if isinstance(each, Index) and each.made_from), None)
    says = f"the index {index.index.name} says" if index else "it was measured at"
    advice = f"{_CHANGED} Delete the index, or give index() another version." if index else _forget(op)
    with context.locate_errors(rows):
        raise RowError(row, f"the row has {max(0, lengths[row]):,} tokens, but {says} {expected[row]:,}. {advice}")


def _forget(op: Op) -> str:
    """Deletes the measurements that a loader has taken of these rows, and says what to do."""
    for read in reads_in(op).values():
        if read.index and read.is_measured:
            discard(Path(read.index.name))
    return f"{_CHANGED} A new run will measure again. If the results vary, give it Loader(measure=False)."
