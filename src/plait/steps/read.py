"""Reading a source: in file order or shuffled, whole or a range of it."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from plait.core import Context, Indexed, Slots, Step, Traits
from plait.order.grouping import distinct, groups, inverse, offsets_of
from plait.order.hashing import Ints
from plait.order.shuffle import SourceOrder, Visit
from plait.rows import ArrowColumn, Column, Origins, Rows, SpanColumn
from plait.rows.encoded import EncodedColumn
from plait.rows.spans import Flat
from plait.rows.table import concat
from plait.runtime.blocks import Block
from plait.sources.base import Source


@dataclass(frozen=True, eq=False)
class Read(Step):
    source: Source
    start: int
    stop: int
    shuffle: bool = False
    window: int | None = None

    @staticmethod
    def whole(source: Source) -> Read:
        return Read(source, 0, int(source.block_rows.sum()))

    def derive(self) -> Traits:
        size = self.stop - self.start
        columns = {field.name: field.type for field in self.source.schema}
        return Traits(columns, size, size, shuffled=self.shuffle, remote=self.source.remote)

    def data(self) -> str:
        """What a saved state knows of the rows."""
        return f"{self._extent()}, {self.source.fingerprint}"

    def describe(self) -> str:
        return f"read{self._shuffling()}"

    def explain(self) -> str:
        return f"read({self.source.name}: {self._extent()}){self._shuffling()}"

    def _extent(self) -> str:
        total, count = int(self.source.block_rows.sum()), self.source.file_count
        part = "" if self.stop - self.start == total else f"{self.start:,} to {self.stop:,} of "
        files = f"{count:,} file{'s' * (count > 1)}, " if count else ""
        return f"{files}{part}{total:,} rows"

    def _shuffling(self) -> str:
        return f" shuffle(window={self.window})" if self.shuffle else ""

    def losses(self) -> Mapping[str, int]:
        return {**self.source.losses, "bad_records": self.source.skipped}

    def shuffled(self, window: int | None) -> Step:
        return self if self.shuffle else replace(self, shuffle=True, window=window)

    def sliced(self, start: int, stop: int | None) -> Step:
        if self.shuffle:
            return super().sliced(start, stop)
        end = self.stop if stop is None else min(self.stop, self.start + stop)
        return replace(self, start=min(self.start + start, end), stop=end)

    def project(self, names: Set[str]) -> Step:
        kept = [name for name in self.source.schema.names if name in names]
        return self if len(kept) == len(self.source.schema) else replace(self, source=self.source.select(kept))

    def bind(self, context: Context) -> Indexed:
        size = self.stop - self.start
        return Indexed(size, _Fetcher(self, context).fetch, lambda rows: {context.path: rows / size if size else 0.0})


class _Hold(NamedTuple):
    """The blocks that a lane is using or will use soon. The store frees a block that nobody holds."""

    stretch: tuple[int, int, int]  # the key of an epoch's block order, and the part of that order
    rows_read: int
    blocks: list[Block]


_NO_HOLD = _Hold((0, 0, 0), 0, [])


class _Fetcher:
    def __init__(self, step: Read, context: Context) -> None:
        self._source, self._store = step.source if context.decode_late else step.source.eager(), context.runtime.blocks
        self._id, self._key = context.add_source(step.source), context.key("shuffle")
        self._columns = [(field.name, field.type) for field in step.source.schema]
        self._decoder = self._source.decoder(context.runtime.cores)
        self._starts = offsets_of(step.source.block_rows)
        self._first_block = int(self._starts.searchsorted(step.start, "right")) - 1
        bounds = self._starts[self._first_block : self._starts.searchsorted(step.stop) + 1]
        window = (step.window or step.stop - step.start) if step.shuffle else None
        self._order = SourceOrder(np.clip(bounds, step.start, step.stop), context.lanes, window, self._key)
        self._holds = self._store.holds[context.path]

    def fetch(self, slots: Slots) -> Rows:
        numbers, rows, visits = self._order.locate(slots.passes, slots.positions)
        numbers, which = distinct(numbers)
        numbers += self._first_block
        # All are opened before any is awaited, so that they are fetched and decoded side by side.
        blocks = [self._store.open(self._source, number) for number in numbers.tolist()]
        if self._order.pooled:
            self._store.kept.update(blocks)
        for visit in visits:
            self._hold(visit, visits[-1].pass_)
        for block in blocks:
            if block.flats is None:
                block.flats = [Flat.of(array) for array in block.rows().columns]
        within = rows - self._starts[numbers][which]
        columns: dict[str, Column]
        if self._decoder is None:
            columns = {name: _gather(dtype, blocks, i, which, within) for i, (name, dtype) in enumerate(self._columns)}
        else:
            records = _gather(blocks[0].rows().schema.types[0], blocks, 0, which, within)
            columns = {name: EncodedColumn(records, self._decoder, name, dtype) for name, dtype in self._columns}
        return Rows(columns, Origins.of(self._id, slots.passes, rows))

    def _hold(self, visit: Visit, newest_pass: int) -> None:
        """Holds a lane's window, and reads ahead as the lane warms up: by half a window, or more if remote."""
        order, (pass_, lane, rows, offset) = self._order, visit
        old = self._holds.pop(pass_, lane) or _NO_HOLD
        if pass_ >= newest_pass - 1 and offset + 1 < order.lane_size(lane):
            ahead = max(rows, order.window_rows) if self._source.remote else order.window_rows // 2
            start, stop = order.stretch(lane, offset, offset + min(ahead, old.rows_read))
            stretch, blocks = (self._key, start, stop), old.blocks
            if stretch != old.stretch:
                numbers = order.blocks(pass_, start, stop)
                blocks = [self._store.open(self._source, self._first_block + number) for number in numbers]
            self._holds.current[pass_, lane] = _Hold(stretch, old.rows_read + rows, blocks)


def _gather(dtype: pa.DataType, blocks: list[Block], index: int, which: Ints, rows: Ints) -> Column:
    """A column whose row i is row rows[i] of blocks[which[i]]."""
    flats = [block.flats[index] for block in blocks]
    if all(flats):
        return SpanColumn.gather(dtype, flats, blocks, which, rows)
    parts = groups(which)
    taken = concat([ArrowColumn(blocks[part].rows().column(index)).take(rows[places]) for part, places in parts])
    return taken if len(parts) == 1 else taken.take(inverse(np.concatenate([places for _, places in parts])))
