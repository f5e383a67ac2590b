"""Getting a source's rows out of its blocks, and keeping the blocks that lanes will need."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from plait.core import Context, Slots
from plait.order.grouping import distinct, groups, inverse, offsets_of
from plait.order.hashing import Ints
from plait.order.mixer import NEVER
from plait.order.shuffle import SourceOrder, Visit
from plait.rows import ArrowColumn, Column, Origins, Rows, SpanColumn
from plait.rows.encoded import EncodedColumn
from plait.rows.originals import TEXT_OF, ColumnWithOriginals
from plait.rows.spans import Flat
from plait.rows.table import concat
from plait.runtime.blocks import Block
from plait.sources.base import Source
from plait.sources.extent import Extent
from plait.sources.row_set import RowSet

_LARGE_ROW = 16 * 2**10  # bytes. Such rows are joined one by one, which copies them once and not three times.


class Fetcher:
    """Gives any rows of a source, by their numbers."""

    def __init__(self, extent: Extent, source: Source, context: Context) -> None:
        """`source` is the extent's, or a twin of it that loads its blocks in another way."""
        self.extent, self._store, self._id = extent, context.runtime.blocks, context.add_source(extent.source)
        self._source = source
        self._columns = [(field.name, field.type) for field in source.schema]
        self._decoder = self._source.decoder(context.runtime.cores)

    def open(self, numbers: list[int]) -> list[Block]:
        """These blocks of the source, and then those of its index. They load while the caller holds them."""
        index = self.extent.index
        if index is None:
            return [self._store.open(self._source, number) for number in numbers]
        numbers = [number for number in numbers if index.block_rows[number]]
        return [self._store.open(each, number) for each in (self._source, index) for number in numbers]

    def listing(self, number: int) -> pa.RecordBatch:
        """The block that says which rows are kept and how long they are: the index's, or else the source's own."""
        return self._store.open(self.extent.index or self._source, number).rows()

    def rows(self, passes: Ints, rows: Ints) -> Rows:
        numbers, which = distinct(self.extent.starts.searchsorted(rows, "right") - 1)
        return self.gather(passes, rows, [self._store.open(self._source, each) for each in numbers.tolist()], which)

    def gather(self, passes: Ints, rows: Ints, blocks: list[Block], which: Ints) -> Rows:
        """Like `rows`, given that row i lies in blocks[which[i]]."""
        for block in blocks:
            if block.flats is None:
                block.flats = [Flat.of(array) for array in block.rows().columns]
        within = rows - self.extent.starts[[block.index for block in blocks]][which]
        columns: dict[str, Column]
        if self._decoder is None:
            columns = {name: _gather(dtype, blocks, i, which, within) for i, (name, dtype) in enumerate(self._columns)}
            for i in range(len(columns), blocks[0].rows().num_columns):
                name = (text := blocks[0].rows().field(i)).name.removeprefix(TEXT_OF)
                columns[name] = ColumnWithOriginals.of(columns[name], _gather(text.type, blocks, i, which, within))
        else:
            records = _gather(blocks[0].rows().schema.types[0], blocks, 0, which, within)
            columns = {name: EncodedColumn(records, self._decoder, name, dtype) for name, dtype in self._columns}
        return Rows(columns, Origins.of(self._id, passes, rows))


class _Hold(NamedTuple):
    """The blocks that a lane is using or will use soon. The store frees a block that nobody holds."""

    stretch: tuple[int, int, int]  # the key of an epoch's block order, and the part of that order
    rows_read: int
    blocks: list[Block]


_NO_HOLD = _Hold((0, 0, 0), 0, [])


class RowFetcher:
    """Gives the rows at any positions of a source's order."""

    def __init__(
        self,
        fetcher: Fetcher,
        window: int | None,
        files: Ints | None,
        exclusions: Sequence[tuple[int, RowSet]],
        context: Context,
    ) -> None:
        self._fetcher, self._extent, self._store = fetcher, fetcher.extent, context.runtime.blocks
        self._key, self._bounds = context.key("shuffle"), self._extent.bounds()
        self._exclusions, self._excluded = exclusions, RowSet.union(rows for _, rows in exclusions)
        made_from = context.lanes, window, self._key
        self._order = context.runtime.remembered(
            (context.path, "rows"), (self._extent, made_from), lambda: SourceOrder(self._bounds, files, *made_from)
        )
        self._holds = self._store.holds[context.path]

    def fetch(self, slots: Slots) -> Rows:
        found, rows, visits = self._order.locate(slots.passes, slots.positions)
        found, which = distinct(found)
        # All are opened before any is awaited, so that they load side by side.
        blocks = self._fetcher.open((found + self._extent.blocks.start).tolist())
        if self._order.pooled:
            self._store.kept.update(blocks)
        for visit in visits:
            self._hold(visit, visits[-1].pass_)
        return self._fetcher.gather(slots.passes, self._in_source(rows, found, which), blocks[: len(found)], which)

    def excluded_since(self, slots: Slots) -> Ints:
        """It loads no block of the source."""
        found, rows, _ = self._order.locate(slots.passes, slots.positions)
        numbers, since = found + self._extent.blocks.start, np.full(len(rows), NEVER)
        near = np.flatnonzero(self._excluded.count_in(*self._extent.starts[[numbers, numbers + 1]]))
        if len(near):
            rows = self._in_source(rows[near], *distinct(found[near]))
            for step, excluded in self._exclusions:
                since[near[excluded.holds(rows)]] = step
        return since

    def _in_source(self, rows: Ints, found: Ints, which: Ints) -> Ints:
        """The order counts only the rows that an index kept. Row i lies in block found[which[i]] of the extent."""
        extent = self._extent
        if not extent.index:
            return rows
        kept = [extent.rows(number, self._fetcher.listing(number)) for number in (found + extent.blocks.start).tolist()]
        shifts = offsets_of(np.array(list(map(len, kept))))[:-1] - self._bounds[found]
        numbers: Ints = np.concatenate(kept)[rows + shifts[which]]
        return numbers

    def _hold(self, visit: Visit, newest_pass: int) -> None:
        """Holds a lane's window, and reads ahead as the lane warms up: by half a window, or more if remote."""
        order, (pass_, lane, rows, offset) = self._order, visit
        old = self._holds.pop(pass_, lane) or _NO_HOLD
        if pass_ >= newest_pass - 1 and offset + 1 < order.lane_size(lane):
            ahead = max(rows, order.window_rows) if self._extent.source.remote else order.window_rows // 2
            start, stop = order.stretch(lane, offset, offset + min(ahead, old.rows_read))
            stretch, blocks = (self._key, start, stop), old.blocks
            if stretch != old.stretch:
                numbers = [self._extent.blocks.start + number for number in order.blocks(pass_, start, stop)]
                blocks = self._fetcher.open(self._extent.not_covered(numbers, self._excluded))
            self._holds.current[pass_, lane] = _Hold(stretch, old.rows_read + rows, blocks)


def _gather(dtype: pa.DataType, blocks: list[Block], index: int, which: Ints, rows: Ints) -> Column:
    """A column whose row i is row rows[i] of blocks[which[i]]."""
    flats = [block.flats[index] for block in blocks]
    if all(flats):
        return SpanColumn.gather(dtype, flats, blocks, which, rows)
    first = blocks[0].rows().column(index)
    if len(blocks) > 1 and pa.types.is_struct(dtype) and first.nbytes > _LARGE_ROW * len(first):
        arrays = [block.rows().column(index) for block in blocks]  # such as pictures, as {bytes, path}
        return concat([ArrowColumn(arrays[part][row : row + 1]) for part, row in np.c_[which, rows].tolist()])
    parts = groups(which)
    taken = concat([ArrowColumn(blocks[part].rows().column(index)).take(rows[places]) for part, places in parts])
    return taken if len(parts) == 1 else taken.take(inverse(np.concatenate([places for _, places in parts])))
