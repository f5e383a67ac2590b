"""Reading a source: in file order or shuffled, whole or a range of it."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from plait.core.context import Context
from plait.core.protocols import Indexed, Slots
from plait.core.step import Step, Traits
from plait.order.grouping import distinct, groups, inverse, offsets_of
from plait.order.hashing import Ints
from plait.order.shuffle import SourceOrder, Visit
from plait.rows import columns
from plait.rows.columns import ArrowColumn, Column
from plait.rows.spans import Flat, SpanColumn
from plait.rows.table import Rows, origins_of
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
        return Traits(columns, size, size, shuffled=self.shuffle, lane_threads=8 if self.source.remote else 1)

    def data(self) -> str:
        """What a saved state knows of the rows."""
        total = int(self.source.block_rows.sum())
        part = "" if self.stop - self.start == total else f"{self.start:,} to {self.stop:,} of "
        count = self.source.file_count
        files = f"{count:,} file{'s' * (count > 1)}, " if count else ""
        return f"{files}{part}{total:,} rows, {self.source.fingerprint}"

    def describe(self) -> str:
        return "read" + (f" shuffle(window={self.window})" if self.shuffle else "")

    def explain(self) -> str:
        return f"read({self.source.name}: {self.data().rpartition(',')[0]}){self.describe()[len('read') :]}"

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

    stretch: tuple[int, int]
    rows_read: int
    blocks: list[Block]


_NO_HOLD = _Hold((0, 0), 0, [])


class _Fetcher:
    def __init__(self, step: Read, context: Context) -> None:
        self._source, self._store, self._turns = step.source, context.store, context.turns
        self._id = context.add_source(step.source)
        self._columns = [(field.name, field.type) for field in step.source.schema]
        self._starts = offsets_of(step.source.block_rows)
        self._first_block = int(self._starts.searchsorted(step.start, "right")) - 1
        bounds = self._starts[self._first_block : self._starts.searchsorted(step.stop) + 1]
        window = (step.window or step.stop - step.start) if step.shuffle else None
        self._order = SourceOrder(np.clip(bounds, step.start, step.stop), context.lanes, window, context.key("shuffle"))
        self._holds: dict[tuple[int, int], _Hold] = {}  # by pass and lane
        self._pool: set[Block] = set()

    def fetch(self, slots: Slots) -> Rows:
        numbers, rows, visits = self._order.locate(slots.passes, slots.positions)
        numbers, which = distinct(numbers)
        numbers += self._first_block
        # All are opened before any is awaited, so that they are fetched and decoded side by side.
        blocks = [self._store.open(self._source, number) for number in numbers.tolist()]
        if self._order.pooled:
            self._pool.update(blocks)
        else:
            self._hold(visits)
        if self._source.remote:
            with self._turns.aside():
                for block in blocks:
                    block.rows()
        within = rows - self._starts[numbers][which]
        gathered = {
            name: _gather(kind, blocks, index, which, within) for index, (name, kind) in enumerate(self._columns)
        }
        return Rows(gathered, origins_of(self._id, slots.passes, rows))

    def _hold(self, visits: list[Visit]) -> None:
        """Holds each lane's window, and reads ahead as the lane warms up: by half a window, or more if remote."""
        order, oldest = self._order, visits[-1].pass_ - 1
        for key in [key for key in self._holds if key[0] < oldest]:
            del self._holds[key]
        for pass_, lane, rows, offset in visits:
            old = self._holds.pop((pass_, lane), _NO_HOLD)
            if pass_ >= oldest and offset + 1 < order.lane_size(lane):
                ahead = max(rows, order.window_rows) if self._source.remote else order.window_rows // 2
                stretch, blocks = order.stretch(lane, offset, offset + min(ahead, old.rows_read)), old.blocks
                if stretch != old.stretch:
                    numbers = order.blocks(pass_, *stretch)
                    blocks = [self._store.open(self._source, self._first_block + number) for number in numbers]
                self._holds[pass_, lane] = _Hold(stretch, old.rows_read + rows, blocks)


def _gather(kind: pa.DataType, blocks: list[Block], index: int, which: Ints, rows: Ints) -> Column:
    """A column whose row i is row rows[i] of blocks[which[i]]."""
    for block in blocks:
        if block.derived is None:
            block.derived = [Flat.of(array) for array in block.rows().columns]
    flats = [block.derived[index] for block in blocks]
    if all(flats):
        return SpanColumn.gather(kind, flats, blocks, which, rows)
    parts = groups(which)
    taken = columns.concat(
        [ArrowColumn(blocks[part].rows().column(index)).take(rows[places]) for part, places in parts]
    )
    return taken if len(parts) == 1 else taken.take(inverse(np.concatenate([places for _, places in parts])))
