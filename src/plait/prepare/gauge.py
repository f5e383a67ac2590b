"""Taking the measures of any rows of a source, with as little reading and computing as they allow."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa

from plait.core import Context, Op, RowWise
from plait.errors import ConfigError, RowError, suggest
from plait.io.cancel import check_cancelled
from plait.ops.chat import ApplyChat
from plait.ops.decode import Decode, DecodeAudio, DecodeImages
from plait.ops.filter import Filter
from plait.ops.filter.formula import Formula
from plait.ops.join import Join
from plait.ops.load_files import LoadFiles
from plait.ops.map import Map
from plait.ops.partition import InPart
from plait.ops.read import Read
from plait.ops.select_columns import Select
from plait.ops.sizes import costs_of_column, keys_of_column, sizes_of_column
from plait.ops.split import Split
from plait.ops.tokenize import Tokenize
from plait.order.grouping import distinct
from plait.order.hashing import Ints
from plait.rows import Column, Origins, Rows
from plait.runtime.runtime import Runtime
from plait.sources.index import DROPPED, LENGTH, UNMEASURED, Records, StoredColumn
from plait.sources.keys import hashes_of_column
from plait.sources.row_set import RowSet

# "tokens" is the kind that index() takes: a length, unless the rows turn out to have no such column.
_DTYPES = {
    "length": "<u4",
    "tokens": "<u4",
    "bulk": "<u4",
    "size": "<f8",
    "verdict": "u1",
    "cost": "<f8",
    "key": "<u8",
    "items": "<u4",
    "lookup": "<u8",
    "header": "<u8",
}
_TEXT = (pa.string(), pa.large_string(), pa.string_view(), None)  # a type that is not known may be text
_MOST_ROWS, _MOST_BYTES = 1000, 32 * 2**20  # that go through the ops together
_MOST_HELD = 2**18  # rows of the blocks that those lie in, since a sample takes a few from each of many


class Measure(NamedTuple):
    """One column of an index.

    length   that of the list in `column`
    size     that of the list in `column`, or the number there
    cost     the same, which must not be negative
    header   what the decoder `op.chain()[after]` makes of the rows' headers: a picture's size, or a recording's length
    key      a hash of the value in `column`
    items    how many texts the list in `column` has
    lookup   one by which a join finds the row
    bulk     a rough weight: the length of input_ids, or else the bytes of the text columns, and at least 1
    verdict  1 if the filter `op.chain()[after - 1]` keeps the row. A row that it rejects stays in the index, with 0
             here and in all later measures. The rows that any other filter rejects are dropped from the index.
    """

    name: str  # LENGTH is the index's main column
    after: int  # it is taken after so many ops of `op.chain()`, of which the Read is the first
    kind: str
    column: str = ""
    item: int = 0  # a key of a list of texts is that of one of its `items`, of which no row may have more
    items: int = 1


class Gauge:
    """Measures rows of `op`: a Read in file order, and then row-wise ops and filters. Threads may share it."""

    needs_sample = True  # or else its results follow from the files alone

    def __init__(self, op: Op, measures: Sequence[Measure], passed_over: RowSet, world_size: int = 1) -> None:
        self.op, self.measures, self.passed_over = op, measures, passed_over
        self._taken = [_by_header(each, op.chain()) for each in measures]
        self.columns: list[StoredColumn] = [
            (each.name, _DTYPES[each.kind], ()) for each in measures if each.name != LENGTH
        ]
        self.dtype = np.dtype([(LENGTH, "<u4"), *self.columns])
        self.has_lengths = len(self.columns) < len(measures)
        read, *self._ops = op.chain()
        assert isinstance(read, Read)
        self.read, self.extent = read, read.extent
        needed, self._shortcuts = _plan(op.chain(), self._taken)
        self.projected = read if needed is None else read.project(needed)
        self.ops_run = [each for each in self._ops if each not in self._shortcuts]
        self.draws = any(isinstance(each, Map | DecodeImages) and each.with_rng for each in self.ops_run)

        self.context = Context(Runtime(world_size=world_size))
        assert isinstance(self.projected, Read)
        self._fetcher = self.projected.fetcher(self.context)
        self._changes = {each: each.change(self.context) for each in self.ops_run if isinstance(each, RowWise)}
        self._piece = self._fewest = 2 * self.context.runtime.cores
        self._blocks = threading.local()  # those that a thread has used last, and will use next

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.op, self.measures, self.passed_over)

    def close(self) -> None:
        self.context.runtime.close()

    def rows_in(self, block: int) -> Ints:
        """The numbers in the source of a block's rows that are to be measured."""
        rows = self.extent.rows(block, self.extent.index and self.extent.index.load(block))
        return rows[~self.passed_over.holds(rows)]

    def fetch(self, numbers: Ints, pass_: int = 0) -> Rows:
        return self._fetcher.rows(np.full(len(numbers), pass_), numbers)

    def dropped(self, count: int) -> Records:
        records = np.zeros(count, self.dtype)
        records[LENGTH] = DROPPED
        return records

    def __call__(self, numbers: Ints, pass_: int = 0) -> Records:
        """The records of the rows with these ascending numbers."""
        records, start = np.zeros(len(numbers), self.dtype), 0
        records[LENGTH] = 0 if self.has_lengths else UNMEASURED
        blocks, which = distinct(self.extent.starts.searchsorted(numbers, "right") - 1)
        ends = self.extent.source.block_rows[blocks].cumsum()
        while start < len(numbers):
            check_cancelled()
            beyond = ends.searchsorted(ends[which[start]] + _MOST_HELD, "right")
            stop = min(int(which.searchsorted(beyond)), start + self._piece)
            with self.context.runtime.blocks.watching():
                if self.projected.traits.columns:
                    self._blocks.held = self._fetcher.open(blocks[which[start] : which[stop - 1] + 2].tolist())
                    rows = self.fetch(numbers[start:stop], pass_)
                else:
                    rows = Rows({}, Origins.of(0, pass_, numbers[start:stop]))
                largest = self._fill(records[start:stop], rows)
            self._piece = max(self._fewest, min(_MOST_ROWS, 4 * self._piece, len(rows) * _MOST_BYTES // largest))
            start = stop
        return records

    def _fill(self, records: Records, rows: Rows) -> int:
        """Sends rows through the ops. Gives the most bytes that they took on the way."""
        left, largest = np.arange(len(rows)), 1  # which of the records the rows belong to
        for after, op in enumerate([self.read, *self._ops], 1):
            measures = [each for each in self._taken if each.after == after]
            if isinstance(op, Filter):
                kept = op.kept(rows := rows.decoded(), self.context)
                if all(each.kind != "verdict" for each in measures):
                    records[np.delete(left, kept)] = self.dropped(1)
                rows, left = rows.take(kept), left[kept]
            elif op in self._shortcuts:
                columns = {name: rows.columns.get(source) for name, source in self._shortcuts[op].items()}
                rows = Rows({name: each for name, each in columns.items() if each is not None}, rows.origins)
            elif isinstance(op, RowWise):
                rows = self._changes[op](rows)
            if not len(rows):
                break
            for measure in measures:
                with self.context.locate_errors(rows := rows.decoded()):
                    is_header = measure.kind == "header"
                    values = self._headers(after, rows) if is_header else self.values(measure, rows, op)
                    records[measure.name][left] = values
            largest = max(largest, rows.nbytes)
        return largest

    def values(self, measure: Measure, rows: Rows, op: Op) -> Any:
        return _values(measure, rows, op)

    def _headers(self, after: int, rows: Rows) -> list[int]:
        decoder = self._ops[after - 1]
        assert isinstance(decoder, Decode)
        return decoder.by_header(self.context, rows)


def _by_header(measure: Measure, chain: list[Op]) -> Measure:
    """The length of a decoded recording is taken before it is decoded."""
    column: str | None = measure.column
    for before in reversed(range(1, measure.after) if measure.kind in ("size", "cost") else ()):
        if isinstance(op := chain[before], DecodeAudio) and op.name == column:
            return measure._replace(after=before, kind="header")
        if column and isinstance(op, RowWise):
            column = op.source_of(column)
    return measure


def _plan(chain: list[Op], measures: Sequence[Measure]) -> tuple[set[str] | None, dict[Op, dict[str, str]]]:
    """The columns to read, and the ops that need not run, each with the needed columns that it only passes on.

    It works back from the end. None stands for all columns.
    """
    needed: set[str] | None = set()
    shortcuts: dict[Op, dict[str, str]] = {}
    for after, op in reversed(list(enumerate(chain, 1))):
        for measure in measures:
            if measure.after == after:
                is_header = measure.kind == "header"
                used = {*cast(Decode, chain[after]).header_inputs} if is_header else _looked_at(measure, op)
                needed = _union(needed, used)
        if isinstance(op, Filter):
            needed = _union(needed, _inputs(op))
        elif isinstance(op, RowWise):
            passed_on = {name: source for name in needed or () if (source := op.source_of(name)) is not None}
            if passed_on.keys() == needed:
                needed, shortcuts[op] = set(passed_on.values()), passed_on
            elif needed is not None or isinstance(op, Select):
                needed = _union(set(passed_on.values()), _inputs(op))
    return needed, shortcuts


def _union(first: set[str] | None, second: set[str] | None) -> set[str] | None:
    return None if first is None or second is None else first | second


def _inputs(op: RowWise | Filter) -> set[str] | None:
    """The columns that an op looks at."""
    if isinstance(op, InPart):
        return {op.test.column}
    if isinstance(op, Split):
        return set() if op.test.key is None else {op.test.key}
    if isinstance(op, Filter) and not callable(op.test):
        return set(Formula(op.test).columns())
    if isinstance(op, ApplyChat) and (known := op.upstream.traits.columns) is not None:
        return set(op.tokenizer.columns(known))
    if isinstance(op, Join):
        return op.inputs()
    if isinstance(op, Tokenize):
        return {op.text}
    if isinstance(op, Decode):
        return set(op.inputs)
    if isinstance(op, LoadFiles):
        return {op.name}
    return set(op.names) if isinstance(op, Select) else None


def _looked_at(measure: Measure, op: Op) -> set[str] | None:
    if measure.kind != "bulk":
        return set() if measure.kind == "verdict" else {measure.column}
    if (known := op.traits.columns) is None:
        return None
    return {"input_ids"} if "input_ids" in known else {name for name, dtype in known.items() if dtype in _TEXT}


def _values(measure: Measure, rows: Rows, op: Op) -> Any:
    if measure.kind == "verdict":
        return 1
    if measure.kind == "bulk":
        ids = rows.columns.get("input_ids")
        bulk = sum(map(_text_bytes, rows.columns.values())) if ids is None else ids.lengths()
        return np.clip(bulk, 1, UNMEASURED - 1)
    if (column := rows.columns.get(measure.column)) is None:
        if measure.kind == "tokens":
            return UNMEASURED
        advice = "Call tokenize first." if measure.column == "input_ids" else suggest(measure.column, rows.columns)
        raise ConfigError(f"The rows need a column {measure.column!r} after {op.explain()}. {advice}")
    if of_column := {"size": sizes_of_column, "cost": costs_of_column}.get(measure.kind):
        return of_column(measure.column, column)
    if measure.kind == "key":
        return keys_of_column(measure.column, column, measure.item, measure.items)
    if measure.kind == "items":
        return column.lengths().clip(0)
    if measure.kind == "lookup":
        return hashes_of_column(measure.column, column)
    lengths = column.lengths()
    if len(bad := np.flatnonzero((lengths < 0) | (lengths >= UNMEASURED))):
        row = int(bad[0])
        what = f"{lengths[row]:,} tokens" if lengths[row] > 0 else f"{column.slice(row, row + 1).to_list()[0]!r:.80}"
        raise RowError(row, f"cannot index a row whose {measure.column} is {what}. Filter out or fix such rows.")
    return lengths


def _text_bytes(column: Column) -> Ints | int:
    if column.dtype not in _TEXT:
        return 0
    return np.array([len(each.encode(errors="replace")) if isinstance(each, str) else 0 for each in column.to_list()])
