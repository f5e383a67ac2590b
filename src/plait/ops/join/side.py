"""Getting any rows of the dataset that is joined to another, without holding much of it."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np
import pyarrow as pa

from plait.core import Context, Op, RowWise
from plait.errors import warn
from plait.io import disk_cache
from plait.io.remote import REQUESTS
from plait.ops.read import Read
from plait.ops.select_columns import as_run
from plait.order.grouping import distinct, groups, offsets_of
from plait.order.hashing import Ints
from plait.order.mixer import NEVER
from plait.rows import ArrowColumn, Column, Origins, Rows
from plait.rows.table import concat
from plait.rows.written import as_type
from plait.runtime.blocks import Block
from plait.runtime.executor import parallel_map
from plait.sources import slices
from plait.sources.base import Place, Source

_SMALL_BYTES, _PAGE_BYTES = 16 * 2**20, 8 * 2**10
_FEWEST_ROW_BYTES = 32  # what a row counts as, however well it is compressed


def _needs_pages(source: Source) -> bool:
    size = int(source.block_rows.sum()) * max(source.row_bytes, _FEWEST_ROW_BYTES)
    return size > _SMALL_BYTES and not (source.in_memory or source.by_reference)


class Side:
    """Its rows have origins of their own, which only its errors see. Threads may share it."""

    def __init__(self, op: Op, context: Context, blocks: int | None) -> None:
        """It holds so many `blocks`. None says that rows are asked for from all over the source."""
        read, *ops = as_run(op)
        assert isinstance(read, Read)
        self._source = read.source
        self._context = context = replace(context.looking_at(None), sources=[])
        self._stored: Callable[[Ints], Rows]
        if blocks is None and _needs_pages(read.source):
            self._stored = _Pages(read.source, context).rows
        else:
            self._stored = _Blocks(read, context, NEVER if blocks is None else blocks).rows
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


def blocks_to_hold(ours: Op, theirs: Source, context: Context) -> int:
    """For a join by row: twice the blocks that lie beside the shuffle windows of this rank's lanes."""
    ranks, blocks = min(context.lanes, context.runtime.world_size), 0.0
    if isinstance(ours, Read) and (pool := ours.pool_rows()):
        if ours.window is None or pool >= ours.stop - ours.start:
            return NEVER
        blocks = sum(ours.window / ranks / source.block_rows.mean() for source in (ours.source, theirs))
    return 2 * int(blocks + 2 * context.lanes / ranks)


class _Blocks:
    """Holds the blocks that were used last."""

    def __init__(self, read: Read, context: Context, most: int) -> None:
        self._fetcher, self._most = read.fetcher(context), most
        self._held, self._lock = OrderedDict[int, list[Block]](), threading.Lock()

    def rows(self, numbers: Ints) -> Rows:
        blocks = distinct(self._fetcher.extent.starts.searchsorted(numbers, "right") - 1)[0].tolist()
        opened = {block: self._fetcher.open([block]) for block in blocks}
        with self._lock:
            for block, held in opened.items():
                self._held[block] = held
                self._held.move_to_end(block)
            while len(self._held) > self._most:
                self._held.popitem(last=False)
        return self._fetcher.rows(np.zeros_like(numbers), numbers)


class _Pages:
    """Decoding a block for each row would be far too slow. So each is decoded once, into small pages in the cache."""

    def __init__(self, source: Source, context: Context) -> None:
        self._source, self._id, self._starts = source.eager(), context.add_source(source), offsets_of(source.block_rows)
        self._name = source.name, source.fingerprint, source.stamps(), source.schema.serialize().to_pybytes()
        self._page_rows, self._decodes = max(1, _PAGE_BYTES // max(source.row_bytes, _FEWEST_ROW_BYTES)), count()

    def rows(self, numbers: Ints) -> Rows:
        """The `numbers` ascend."""
        schema, threads = self._source.schema, REQUESTS // 2 if self._source.remote else 1
        blocks = [(block, numbers[at]) for block, at in groups(self._starts.searchsorted(numbers, "right") - 1)]
        taken = [page for found in parallel_map(lambda each: self._taken(*each), blocks, threads) for page in found]
        columns = {
            field.name: as_type(concat([page[at] for page in taken]), field.type) for at, field in enumerate(schema)
        }
        return Rows(columns, Origins.of(self._id, 0, numbers))

    def _taken(self, block: int, numbers: Ints) -> list[list[Column]]:
        """The columns of these rows, page by page."""
        source, size, within = self._source, int(self._source.block_rows[block]), numbers - self._starts[block]
        pages, found = -(-size // self._page_rows), list[list[Column]]()
        decoded = partial(self._decoded, block)
        for page, at in groups(((within + 1) * pages - 1) // size):  # page k starts at row size * k // pages
            rows = slices.read((self._name, block, pages), decoded, size, page, pages, source.name)
            in_page = within[at] - size * page // pages
            found.append([ArrowColumn(array).take(in_page) for array in rows.columns])
        return found

    def _decoded(self, block: int) -> list[pa.RecordBatch]:
        """The first that it decodes shows whether the cache has room for all."""
        rows, is_first = self._source.load(block), next(self._decodes) == 0
        size = rows.nbytes * int(self._starts[-1]) // max(1, rows.num_rows)
        if is_first and size > (limit := disk_cache.limit()):
            warn(
                f"{self._source.name} decodes to about {size:,} bytes, but the cache holds {limit:,}. So unless the "
                "keys come in its order, a join will decode a whole block for most rows. Raise PLAIT_CACHE_LIMIT, "
                "read fewer of its columns, or cache() the joined rows."
            )
        return [rows]
