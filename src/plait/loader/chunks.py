"""Reading an epoch in chunks. A chunk is this rank's rows for many steps, with the cursors after each step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from plait.core import Cursors, Indexed, Reader, Slots
from plait.core.changes import Change
from plait.loader.chunk_sizer import ChunkSizer
from plait.loader.epoch import Epoch
from plait.loader.ranks import Part
from plait.order.hashing import Ints
from plait.rows import Origins, Rows
from plait.runtime.executor import parallel_map

_REMOTE_LANES = 8  # read at once, however few the cores


class ChunkMetadata(NamedTuple):
    """What is kept of a chunk once its batches are made: enough for states, statistics and traces."""

    epoch: Epoch
    first_tick: int
    parts: list[Part]  # one for each step
    bounds: list[int]  # of each step's rows in the chunk
    origins: Origins
    tokens: Ints | None  # in each row's input_ids
    cursors: Cursors  # [1 + steps, lanes, fields]: before the chunk, then after each step


class Chunk(NamedTuple):
    rows: Rows
    metadata: ChunkMetadata


class EpochEnd(NamedTuple):
    cursors: Cursors
    dropped_rows: int  # by last="drop"


_Result = tuple[Chunk | None, EpochEnd | None]


def read_chunks(
    epoch: Epoch, tick: int, cursors: Cursors, stop: int | None, sizer: ChunkSizer, threaded: bool, serving: bool = True
) -> Iterator[Chunk | EpochEnd]:
    """From a tick until `stop` or the epoch's end. Unless it is `serving`, only the cursors are of use.

    When a chunk fails, its steps are read again one by one. So the batches before a bad row are all
    handed over, and the error comes at about the same step however far ahead the loader reads.
    """
    context = epoch.context
    read = _reader(epoch, cursors, threaded, serving)
    failure, failed_until = None, 0
    while stop is None or tick < stop:
        limits = [at for at, _ in context.batches.phases if at > tick] + ([] if stop is None else [stop])
        count = 1 if failure else min([sizer.begin(), *(limit - tick for limit in limits)])
        try:
            chunk, end = read(tick, count)
        except Exception as error:
            if count == 1:
                raise
            read, failure, failed_until = _reader(epoch, cursors, False, serving), error, tick + count
            continue
        if chunk is not None:
            count = len(chunk.metadata.parts)
            # References hold whole blocks, so a chunk keeps its lanes' rows alive, and not only this rank's slots.
            rows = count * context.batches.size(tick) * len(epoch.lanes) // context.lanes
            sizer.end(count, rows, chunk.rows.nbytes * rows / len(chunk.rows))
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


def _reader(epoch: Epoch, cursors: Cursors, threaded: bool, serving: bool) -> Callable[[int, int], _Result]:
    """A function that takes a first tick and a number of steps."""
    bound, traits = epoch.bound, epoch.pipeline.traits
    if isinstance(bound, Indexed):
        return partial(_fetch, epoch, bound)
    # One thread more than the cores keeps them all busy while a lane runs its Python.
    threads = max(traits.releases_gil * epoch.runtime.cores + 1, traits.remote * _REMOTE_LANES)
    bound, tail = bound.without_threaded_tail()
    tail = tail if serving else lambda rows: rows
    readers = [bound.open(lane, 0, cursor) for lane, cursor in zip(epoch.lanes, cursors, strict=True)]
    return partial(_read_lanes, epoch, readers, tail, threads if threaded and not traits.one_thread else 1)


def _fetch(epoch: Epoch, bound: Indexed, tick: int, count: int) -> _Result:
    count = count if epoch.end is None else min(count, epoch.end - tick)
    if count <= 0:
        return None, EpochEnd(epoch.first_cursors(), epoch.short_rows if epoch.last == "drop" else 0)
    size = epoch.context.batches.size(tick)
    starts = epoch.context.batches.position(tick) + size * np.arange(count)
    if bound.filled is not None:
        filled = bound.filled(starts)
    else:
        filled = np.full(count, size) if bound.size is None else bound.size - starts
    parts, positions = epoch.parts(size, starts, np.minimum(filled, size))
    rows = bound.fetch(Slots(np.zeros_like(positions), positions))
    return _chunk(epoch, rows, tick, parts, np.zeros((count + 1, len(epoch.lanes), 0), np.int64)), None


def _read_lanes(epoch: Epoch, readers: list[Reader], tail: Change, threads: int, tick: int, count: int) -> _Result:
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
            return None, end
    starts = size * np.arange(count)
    parts, positions = epoch.parts(size, starts, np.minimum(got * lanes - starts, size))
    offsets, lane = np.divmod(positions, lanes)
    rows = tail(Rows.concat([rows for rows, _ in reads]).take((lane - epoch.lanes.start) * got + offsets))
    edges = np.minimum(np.arange(count + 1) * width, got)
    return _chunk(epoch, rows, tick, parts, np.stack([marks(edges) for _, marks in reads], axis=1)), end


def _chunk(epoch: Epoch, rows: Rows, tick: int, parts: list[Part], cursors: Cursors) -> Chunk:
    bounds, tokens = [0, *accumulate(len(part.positions) for part in parts)], None
    if "input_ids" in rows.columns:
        rows = rows.decoded()
        tokens = rows.columns["input_ids"].lengths()
    return Chunk(rows, ChunkMetadata(epoch, tick, parts, bounds, rows.origins, tokens, cursors))
