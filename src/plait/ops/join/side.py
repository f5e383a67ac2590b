"""Getting any rows of the dataset that is joined to another, without holding much of it."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from plait.core import Context, Op, RowWise, Transform
from plait.io.remote import REQUESTS
from plait.ops.read import Read
from plait.ops.select_columns import Select
from plait.order.grouping import distinct, groups, offsets_of
from plait.order.hashing import Ints
from plait.rows import ArrowColumn, Origins, Rows
from plait.rows.buffers import to_arrow
from plait.rows.table import concat
from plait.rows.written import as_type
from plait.runtime.blocks import Block
from plait.runtime.executor import parallel_map
from plait.sources import slices
from plait.sources.base import Place, Source

_SMALL_BYTES, _PAGE_BYTES = 16 * 2**20, 8 * 2**10
_FEWEST_ROW_BYTES = 32  # what a row counts as, however well it is compressed


def bytes_to_copy(source: Source) -> int:
    """About what lookups by key put into the cache, or 0 if they read the source itself."""
    size = int(source.block_rows.sum()) * max(source.row_bytes, _FEWEST_ROW_BYTES)
    return 0 if source.in_memory or source.by_reference or size <= _SMALL_BYTES else size


class Side:
    """Its rows have origins of their own, which only its errors see. Threads may share it."""

    def __init__(self, op: Op, context: Context, window: int | None) -> None:
        """Rows are asked for from all over the source or else from a `window` of so many, which moves along."""
        read, *ops = _as_run(op)
        assert isinstance(read, Read)
        self._source = read.source
        self._context = context = replace(context.looking_at(None), sources=[])
        self._stored: Callable[[Ints], Rows]
        if window is None and bytes_to_copy(read.source):
            self._stored = _Pages(read.source, context).rows
        else:
            self._stored = _Blocks(read, context, window or 0).rows
        # Its filters need not run, since the index of its keys has only the rows that they keep.
        self._changes = [each.change(context) for each in ops if isinstance(each, RowWise)]

    def rows(self, numbers: Ints) -> Rows:
        rows = self._stored(numbers)
        for change in self._changes:
            rows = change(rows)
        with self._context.locate_errors(rows):
            return rows.decoded()

    def place(self, number: int) -> Place:
        return self._source.places([int(number)])[0]


def _as_run(op: Op) -> list[Op]:
    if not isinstance(op, Transform):
        return [op]
    return [*_as_run(op.input if isinstance(op, Select) else op.upstream), op]


class _Blocks:
    """Holds each block until a window's worth of rows has come from others."""

    def __init__(self, read: Read, context: Context, window: int) -> None:
        self._fetcher, self._window, self._fewest = read.fetcher(context), window, 2 * context.lanes
        self._held = OrderedDict[int, tuple[int, list[Block]]]()  # by number, with the rows given before its last use
        self._given, self._lock = 0, threading.Lock()

    def rows(self, numbers: Ints) -> Rows:
        blocks = distinct(self._fetcher.extent.starts.searchsorted(numbers, "right") - 1)[0].tolist()
        opened = {block: self._fetcher.open([block]) for block in blocks}
        with self._lock:
            self._given += len(numbers)
            for block, held in opened.items():
                self._held[block] = self._given, held
                self._held.move_to_end(block)
            while len(self._held) > self._fewest and next(iter(self._held.values()))[0] < self._given - self._window:
                self._held.popitem(last=False)
        return self._fetcher.rows(np.zeros_like(numbers), numbers)


class _Pages:
    """Decoding a block for each row would be far too slow. So each is decoded once, into small pages in the cache."""

    def __init__(self, source: Source, context: Context) -> None:
        self._source, self._id, self._starts = source.eager(), context.add_source(source), offsets_of(source.block_rows)
        self._name = source.name, source.fingerprint, source.stamps(), source.schema.serialize().to_pybytes()
        self._page_rows = max(1, _PAGE_BYTES // max(source.row_bytes, _FEWEST_ROW_BYTES))

    def rows(self, numbers: Ints) -> Rows:
        """The `numbers` ascend."""
        schema, threads = self._source.schema, REQUESTS // 2 if self._source.remote else 1
        blocks = [(block, numbers[at]) for block, at in groups(self._starts.searchsorted(numbers, "right") - 1)]
        taken = [rows for found in parallel_map(lambda each: self._taken(*each), blocks, threads) for rows in found]
        columns = {
            field.name: as_type(concat([ArrowColumn(rows.column(at)) for rows in taken]), field.type)
            for at, field in enumerate(schema)
        }
        return Rows(columns, Origins.of(self._id, 0, numbers))

    def _taken(self, block: int, numbers: Ints) -> list[pa.RecordBatch]:
        source, size, within = self._source, int(self._source.block_rows[block]), numbers - self._starts[block]
        pages, found = -(-size // self._page_rows), []
        for page, at in groups(((within + 1) * pages - 1) // size):  # page k starts at row size * k // pages
            rows = slices.read((self._name, block, pages), lambda: [source.load(block)], size, page, pages, source.name)
            found.append(rows.take(to_arrow(within[at] - size * page // pages)))
        return found
