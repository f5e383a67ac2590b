"""Reading an epoch in chunks. A chunk is this rank's rows for many steps, with the cursors after each step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from plait.core import Cursors, Indexed, Reader, Slots
from plait.io.cancel import current
from plait.loader.chunk_sizer import ChunkSizer
from plait.loader.epoch import Epoch
from plait.loader.ranks import Part
from plait.loader.tables import Table, tables_of
from plait.loader.whole import shared_out
from plait.order.grouping import inverse, ranges
from plait.order.hashing import Ints
from plait.rows import Origins, Rows
from plait.rows.table import NO_ROWS
from plait.runtime.executor import Executor, parallel_map


class ChunkMetadata(NamedTuple):
    """What is kept of a chunk once its batches are made: enough for states, statistics and traces."""

    epoch: Epoch
    parts: list[Part]  # one for each step
    bounds: list[int]  # of each step's rows in the chunk
    origins: Origins
    tokens: Ints | None  # in each row's input_ids
    cursors: Cursors  # [1 + steps, lanes, fields]: before the chunk, then after each step
    sums: Any = None  # [steps, whole.SUMS], where the batches have costs


class Chunk(NamedTuple):
    tables: list[Table]
    metadata: ChunkMetadata


class EpochEnd(NamedTuple):
    cursors: Cursors
    dropped_rows: int  # by last="drop"


class _Read(NamedTuple):
    """Some steps' rows, before the pipeline's late changes."""

    rows: Rows
    parts: list[Part]  # none if the epoch ended before the first step
    cursors: Cursors
    end: EpochEnd | None = None


class _Fetched(NamedTuple):
    """Some steps' rows, after all the late changes but the threaded tail."""

    tables: list[Table]
    parts: list[Part]
    cursors: Cursors
    end: EpochEnd | None
    sums: Any = None


def read_chunks(
    epoch: Epoch, tick: int, cursors: Cursors, stop: int | None, sizer: ChunkSizer, threaded: bool
) -> Iterator[Chunk | EpochEnd]:
    """From a tick until `stop` or the epoch's end.

    When a chunk fails, its steps are read again one by one. So the batches before a bad row are all
    handed over, and the error comes at about the same step however far ahead the loader reads.
    """
    context = epoch.context
    reader = _ChunkReader(epoch, cursors, stop, threaded)
    failure, failed_until = None, 0
    while stop is None or tick < stop:
        try:
            with context.runtime.blocks.watching():
                chunk, end = reader.read(tick, 1 if failure else sizer.begin())
        except Exception as error:
            if reader.steps == 1:
                raise
            reader.wait()
            failure, failed_until = error, tick + reader.steps
            reader = _ChunkReader(epoch, cursors, stop, False)
            continue
        if chunk is not None:
            count = len(chunk.metadata.parts)
            # Rows hold whole blocks, so a chunk keeps its lanes' rows alive, and not only this rank's slots.
            rows, own = (
                count * context.batches.size(tick) * len(epoch.lanes) // context.lanes,
                chunk.metadata.bounds[-1],
            )
            rows = own * epoch.rank.world_size if epoch.plans_whole else rows
            sizer.end(count, rows, sum(table.rows.nbytes for table in chunk.tables) * rows / own)
            tick, cursors = tick + count, chunk.metadata.cursors[-1]
            yield chunk
            del chunk
        if failure and (end is not None or (tick >= failed_until and tick != stop)):
            # The steps passed when read one by one, so the error was transient. Raise it anyway: it may be a flaky
            # user function.
            raise failure
        if end is not None:
            yield end
            return


class _ChunkReader:
    """While one chunk is in the pipeline's threaded tail, such as `decode_images`, it reads the next one's rows."""

    def __init__(self, epoch: Epoch, cursors: Cursors, stop: int | None, threaded: bool) -> None:
        self._late, self._tail = epoch.bound.late.without_threaded_tail()
        threaded = threaded and not epoch.form.has_iterable  # an iterable needs one thread
        self._epoch, self._stop, self._read = epoch, stop, _reading(epoch, cursors, threaded)
        self._executor = Executor(1, current.scope) if self._tail and threaded else None
        self._ahead: tuple[int, Future[_Fetched]] | None = None  # its steps, and its rows
        self.steps = 0  # that the latest `read` was for

    def read(self, tick: int, wanted: int) -> tuple[Chunk | None, EpochEnd | None]:
        """Each call must start where the last one ended. If its rows were read ahead, `wanted` is for the next."""
        ahead, self._ahead = self._ahead, None
        self.steps = ahead[0] if ahead else self._limited(tick, wanted)
        tables, parts, cursors, end, sums = ahead[1].result() if ahead else self._rows(tick, self.steps)
        if not parts:
            return None, end
        if self._executor and end is None and (following := tick + len(parts)) != self._stop:
            steps = self._limited(following, wanted)
            self._ahead = steps, self._executor.future(partial(self._rows, following, steps))
        tables = [(table.changed(self._tail) if self._tail else table).own() for table in tables]
        if measures := self._epoch.stages.plan.measures:
            for table in tables:
                measures.check(table.rows, self._epoch.context)
        return _chunk(self._epoch, tables, parts, cursors, sums), end

    def wait(self) -> None:
        """Until it has stopped reading ahead, since two readers of one lane must not run at once."""
        if self._ahead:
            self._ahead[1].exception()

    def _rows(self, tick: int, steps: int) -> _Fetched:
        rows, parts, cursors, end = self._read(tick, steps)
        if not parts:
            return _Fetched([], parts, cursors, end)
        rows, parts, sums = (
            shared_out(self._epoch, rows, parts, tick) if self._epoch.plans_whole else (rows, parts, None)
        )
        return _Fetched(
            [each.changed(self._fetch) for each in tables_of(self._epoch, rows, parts)], parts, cursors, end, sums
        )

    def _fetch(self, rows: Rows) -> Rows:
        """For a tail, it also fetches the bytes that the rows refer to, such as the members of a tar."""
        return self._late(rows).decoded(for_python=True) if self._tail else self._late(rows)

    def _limited(self, tick: int, steps: int) -> int:
        """A chunk ends where the batch size changes."""
        ends = [at for at, _ in self._epoch.context.batches.phases] + ([] if self._stop is None else [self._stop])
        return min([steps, *(end - tick for end in ends if end > tick)])


def _reading(epoch: Epoch, cursors: Cursors, threaded: bool) -> Callable[[int, int], _Read]:
    """A function that takes a first tick and a number of steps."""
    if isinstance(bound := epoch.bound, Indexed):
        return partial(_fetch, epoch, bound)
    readers = [bound.open(lane, 0, cursor) for lane, cursor in zip(epoch.lanes, cursors, strict=True)]
    return partial(_read_lanes, epoch, readers, epoch.reading_threads if threaded else 1)


def _ended(end: EpochEnd) -> _Read:
    return _Read(NO_ROWS, [], end.cursors[None], end)


def _fetch(epoch: Epoch, bound: Indexed, tick: int, count: int) -> _Read:
    count = count if epoch.end is None else min(count, epoch.end - tick)
    if count <= 0:
        return _ended(EpochEnd(epoch.first_cursors(), epoch.short_rows if epoch.last == "drop" else 0))
    size = epoch.context.batches.size(tick)
    starts = epoch.context.batches.position(tick) + size * np.arange(count)
    if bound.filled is not None:
        filled = bound.filled(starts)
    else:
        filled = np.full(count, size) if bound.size is None else bound.size - starts
    parts, positions = epoch.parts(size, starts, np.minimum(filled, size))
    rows = bound.fetch(Slots(np.zeros_like(positions), positions))
    return _Read(rows, parts, np.zeros((count + 1, len(epoch.lanes), 0), np.int64))


def _read_lanes(epoch: Epoch, readers: list[Reader], threads: int, tick: int, count: int) -> _Read:
    """Only a pipeline of one lane ever ends."""
    lanes, size = epoch.context.lanes, epoch.context.batches.size(tick)
    width = size // lanes
    reads = list(parallel_map(lambda reader: reader.read_from(count * width), readers, threads))
    got, end = min(len(rows) for rows, _ in reads), None
    if got < count * width:
        assert lanes == 1, "lanes ended unevenly"
        dropped = got % width if epoch.context.drop_last else 0
        end, count = EpochEnd(readers[0].cursor[None], dropped), -(-(got - dropped) // width)
        if not count:
            return _ended(end)
    starts = size * np.arange(count)
    parts, positions = epoch.parts(size, starts, np.minimum(got * lanes - starts, size))
    offsets, lane = np.divmod(positions, lanes)
    rows = Rows.concat([rows for rows, _ in reads]).take((lane - epoch.lanes[0]) * got + offsets)
    edges = np.minimum(np.arange(count + 1) * width, got)
    return _Read(rows, parts, np.stack([marks(edges) for _, marks in reads], axis=1), end)


def _chunk(epoch: Epoch, tables: list[Table], parts: list[Part], cursors: Cursors, sums: Any) -> Chunk:
    bounds = [0, *accumulate(len(part.positions) for part in parts)]
    tables = [each.changed(Rows.decoded) if "input_ids" in each.rows.columns else each for each in tables]
    lengths = [ids.lengths() if (ids := each.rows.columns.get("input_ids")) is not None else None for each in tables]
    origins, tokens = tables[0].rows.origins, lengths[0]
    if len(tables) > 1:
        edges = np.array(bounds)
        places = [ranges(edges[each.steps], np.diff(edges)[each.steps]) for each in tables]
        origins = Rows.interleave([Rows({}, each.rows.origins) for each in tables], places).origins
        if any(each is not None for each in lengths):
            filled = [np.full(len(at), -1) if each is None else each for each, at in zip(lengths, places, strict=True)]
            tokens = np.concatenate(filled)[inverse(np.concatenate(places))]
    return Chunk(tables, ChunkMetadata(epoch, parts, bounds, origins, tokens, cursors, sums))
