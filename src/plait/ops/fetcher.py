"""Getting a source's rows out of its blocks, and keeping the blocks that lanes will need."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from plait.core import Context, Slots
from plait.core.references import references
from plait.order.grouping import distinct, groups, inverse, offsets_of
from plait.order.hashing import Ints
from plait.order.mixer import NEVER
from plait.order.shuffle import SourceOrder, Visit
from plait.rows import ArrowColumn, Column, Origins, Rows, SpanColumn
from plait.rows.buffers import to_numpy
from plait.rows.encoded import EncodedColumn
from plait.rows.spans import Flat
from plait.rows.table import concat
from plait.rows.written import as_type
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
        self.listed = extent.measurements if context.measures or context.dry else extent.index
        self._opened = [each for each in (None if context.dry else source, self.listed) if each is not None]

    def open(self, numbers: list[int]) -> list[Block]:
        """These blocks of the source, and then those that list its rows. They load while the caller holds them."""
        if index := self.extent.index:
            numbers = [number for number in numbers if index.block_rows[number]]
        return [self._store.open(each, number) for each in self._opened for number in numbers]

    def listing(self, number: int) -> pa.RecordBatch:
        """The block that says which rows are kept and how long they are: the index's, or else the source's own."""
        return self._store.open(self.listed or self._source, number).rows()

    def origins(self, passes: Ints, rows: Ints) -> Origins:
        return Origins.of(self._id, passes, rows)

    def fetch(self, references: Rows) -> Rows:
        return self.rows(references.origins.pass_, references.origins.row)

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
            columns = {
                name: as_type(_gather(dtype, blocks, i, which, within), dtype)
                for i, (name, dtype) in enumerate(self._columns)
            }
        else:
            records = _gather(blocks[0].rows().schema.types[0], blocks, 0, which, within)
            columns = {name: EncodedColumn(records, self._decoder, name, dtype) for name, dtype in self._columns}
        return Rows(columns, self.origins(passes, rows))


class _Hold(NamedTuple):
    """The blocks that a lane is using or will use soon. The store frees a block that nobody holds."""

    stretch: tuple[int, int, int]  # the key of an epoch's block order, and the part of that order
    rows_read: int
    blocks: list[Block]


_NO_HOLD = _Hold((0, 0, 0), 0, [])


class RowFetcher:
    """Gives the rows at any positions of a source's order."""

    def __init__(
        self, fetcher: Fetcher, order: SourceOrder, exclusions: Sequence[tuple[int, RowSet]], context: Context
    ) -> None:
        self._fetcher, self._extent, self._store = fetcher, fetcher.extent, context.runtime.blocks
        self._order, self._key, self._dry = order, context.key("shuffle"), context.dry
        self._exclusions, self._excluded = exclusions, RowSet.union(rows for _, rows in exclusions)
        self._holds = self._store.holds[context.path, context.dry]

    def fetch(self, slots: Slots) -> Rows:
        numbers, which, rows, blocks = self._locate(slots)
        in_source = self._listed(numbers, which, rows, ["row"])[0] if self._extent.index else rows
        return self._fetcher.gather(slots.passes, in_source, blocks[: len(numbers)], which)

    def references(self, measures: Mapping[str, str | int], slots: Slots) -> Rows:
        """Each of the `measures` is a column of the index, or the same number for all rows."""
        numbers, which, rows, blocks = self._locate(slots)
        values = {key: np.full(len(rows), each) for key, each in measures.items() if isinstance(each, int)}
        if self._fetcher.listed:
            listed = {key: each for key, each in measures.items() if isinstance(each, str)}
            rows, *columns = self._listed(numbers, which, rows, ["row", *listed.values()])
            values.update(zip(listed, columns, strict=True))
        owners = None if self._dry else np.fromiter(blocks, object, len(numbers))[which]
        return references(self._fetcher.origins(slots.passes, rows), owners, values)

    def excluded_since(self, slots: Slots) -> Ints:
        """It loads no block of the source."""
        found, rows, _ = self._order.locate(slots.passes, slots.positions)
        numbers, since = found + self._extent.blocks.start, np.full(len(rows), NEVER)
        near = np.flatnonzero(self._excluded.count_in(*self._extent.starts[[numbers, numbers + 1]]))
        if len(near):
            rows = rows[near]
            if self._extent.index:
                rows = self._listed(*distinct(numbers[near]), rows, ["row"])[0]
            for step, excluded in self._exclusions:
                since[near[excluded.holds(rows)]] = step
        return since

    def _locate(self, slots: Slots) -> tuple[Ints, Ints, Ints, list[Block]]:
        """The numbers of the blocks, which of them each slot lies in, its row among the kept ones, and the blocks."""
        found, rows, visits = self._order.locate(slots.passes, slots.positions)
        found, which = distinct(found)
        numbers = found + self._extent.blocks.start
        blocks = self._fetcher.open(numbers.tolist())  # all before any is awaited, so that they load side by side
        if self._order.pooled:
            self._store.kept.update(blocks)
        for visit in visits:
            self._hold(visit, visits[-1].pass_)
        return numbers, which, rows, blocks

    def _listed(self, numbers: Ints, which: Ints, rows: Ints, names: list[str]) -> list[Any]:
        """What the index lists for these of its kept rows. The first name is "row", their numbers in the source."""
        assert self._fetcher.listed is not None
        blocks = [self._store.open(self._fetcher.listed, number) for number in numbers.tolist()]
        for block in blocks:
            if block.flats is None:
                batch = block.rows()
                block.flats = dict(zip(batch.schema.names, map(to_numpy, batch.columns), strict=True))
        firsts = self._extent.kept_starts[numbers]
        at = rows + (offsets_of(self._extent.kept_starts[numbers + 1] - firsts)[:-1] - firsts)[which]
        within, *others = (np.concatenate([block.flats[name] for block in blocks])[at] for name in names)
        wide = [each.astype(np.int64) if each.itemsize < 8 and each.dtype.kind == "u" else each for each in others]
        return [within + self._extent.starts[numbers][which], *wide]

    def _hold(self, visit: Visit, newest_pass: int) -> None:
        """Holds a lane's window, and reads ahead as the lane warms up: by half a window, or more if remote."""
        order, (pass_, lane, rows, offset) = self._order, visit
        old = self._holds.pop(pass_, lane) or _NO_HOLD
        if pass_ >= newest_pass - 1 and offset + 1 < order.lane_size(pass_, lane):
            ahead = max(rows, order.window_rows) if self._extent.source.remote else order.window_rows // 2
            start, stop = order.stretch(pass_, lane, offset, offset + min(ahead, old.rows_read))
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
    if len(blocks) > 1 and pa.types.is_struct(first.type) and first.nbytes > _LARGE_ROW * len(first):
        arrays = [block.rows().column(index) for block in blocks]  # such as pictures, as {bytes, path}
        return concat([ArrowColumn(arrays[part][row : row + 1]) for part, row in np.c_[which, rows].tolist()])
    parts = groups(which)
    taken = concat([ArrowColumn(blocks[part].rows().column(index)).take(rows[places]) for part, places in parts])
    return taken if len(parts) == 1 else taken.take(inverse(np.concatenate([places for _, places in parts])))
