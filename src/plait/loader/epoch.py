"""One epoch of a pipeline as one rank sees it, read in chunks of many steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from plait.core.context import Context, Stopped
from plait.core.protocols import Cursors, Field, Indexed, Marks, Reader, Slots, Streaming
from plait.core.step import Step
from plait.loader.chunk_sizer import ChunkSizer
from plait.loader.ranks import Part, Rank
from plait.order.hashing import Ints
from plait.rows.columns import lengths_of
from plait.rows.ragged import RaggedArray
from plait.rows.table import Rows
from plait.runtime.executor import parallel_map


@dataclass(frozen=True)
class ChunkMetadata:
    """What is kept of a chunk once its batches are made: enough for states, statistics and traces."""

    first_step: int
    parts: list[Part]  # one for each step
    bounds: list[int]  # of each step's rows in the chunk
    origins: RaggedArray
    tokens: Ints | None  # in each row's input_ids
    cursors: Cursors  # [1 + steps, lanes, fields]: before the chunk, then after each step


class Chunk(NamedTuple):
    rows: Rows
    ledger: ChunkMetadata


class End(NamedTuple):
    cursors: Cursors
    dropped_rows: int  # by last="drop"


class Epoch:
    def __init__(self, pipeline: Step, context: Context, rank: Rank, last: str) -> None:
        self.context, self._rank, self._last = context, rank, last
        self.bound = pipeline.bind(context)
        self.lanes = rank.lanes(context.lanes)
        self.fields: tuple[Field, ...] = () if isinstance(self.bound, Indexed) else self.bound.fields
        self.indexed = isinstance(self.bound, Indexed)
        self.mixes_batches = isinstance(self.bound, Indexed) and self.bound.filled is not None
        self.short_rows = self.bound.short_rows if isinstance(self.bound, Indexed) else 0
        self._threads = pipeline.traits.lane_threads or 1
        self.end: int | None = None  # the step after its last, where known
        if self.bound.size is not None:
            end, rest = (int(each[0]) for each in context.batches.locate(np.array([self.bound.size])))
            self.end, self.short_rows = end + (rest > 0 and last != "drop"), self.short_rows or rest

    def start(self) -> Cursors:
        return np.zeros((len(self.lanes), len(self.fields)), np.int64)

    def chunks(
        self,
        step: int,
        cursors: Cursors,
        stop: int | None,
        handed: Callable[[], int] | None = None,
        threads: bool = True,
    ) -> Iterator[Chunk | End]:
        """From a step until `stop` or the epoch's End. `handed` counts the batches that the caller has taken.

        When a chunk fails, its steps are read again one by one. So the batches before a bad row are all
        handed over, and the error comes at about the same step however far ahead the loader reads.
        """
        read = self._reader(cursors, self._threads if threads else 1)
        pace = ChunkSizer(self.context, len(self.context.sources) * (1 if self.indexed else len(self.lanes)), handed)
        failure: tuple[Exception, int] | None = None
        while stop is None or step < stop:
            if failure is not None and step >= failure[1]:
                raise failure[0]  # it did not come back, but it is not ours to hide
            limits = [at for at, _ in self.context.batches.phases if at > step] + ([] if stop is None else [stop])
            count = 1 if failure else min([pace.begin(), *(limit - step for limit in limits)])
            try:
                chunk, end = read(step, count)
            except Exception as error:
                if count == 1 or isinstance(error, Stopped):
                    raise
                read, failure = self._reader(cursors, 1), (error, step + count)
                continue
            if chunk is not None:
                count = len(chunk.ledger.parts)
                pace.end(count, *self._weight(chunk))
                step, cursors = step + count, chunk.ledger.cursors[-1]
                yield chunk
                del chunk
            if end is not None:
                if failure is not None:
                    raise failure[0]
                yield end
                return

    def _weight(self, chunk: Chunk) -> tuple[int, float]:
        """The rows and bytes that a chunk keeps alive: its lanes', since references hold whole blocks."""
        rows = len(chunk.ledger.parts) * self.context.batches.size(chunk.ledger.first_step)
        rows = rows * len(self.lanes) // self.context.lanes
        return rows, chunk.rows.nbytes * rows / len(chunk.rows)

    def _reader(self, cursors: Cursors, threads: int) -> Callable[[int, int], tuple[Chunk | None, End | None]]:
        bound = self.bound
        if isinstance(bound, Streaming):
            return _Lanes(self, bound, cursors, threads).read
        return lambda step, count: self._fetch(bound, step, count)

    def _fetch(self, bound: Indexed, step: int, count: int) -> tuple[Chunk | None, End | None]:
        count = count if self.end is None else min(count, self.end - step)
        if count <= 0:
            return None, End(self.start(), self.short_rows if self._last == "drop" else 0)
        size = self.context.batches.size(step)
        starts = self.context.batches.position(step) + size * np.arange(count)
        if bound.filled is not None:
            filled = bound.filled(starts)
        else:
            filled = np.full(count, size) if bound.size is None else bound.size - starts
        parts, positions = self.layout(size, starts, np.minimum(filled, size))
        rows = bound.fetch(Slots(np.zeros_like(positions), positions))
        return chunk_of(rows, step, parts, np.zeros((count + 1, len(self.lanes), 0), np.int64)), None

    def layout(self, size: int, starts: Ints, filled: Ints) -> tuple[list[Part], Ints]:
        """This rank's parts of some batches, and all their positions."""
        self._rank.check(size)
        reals = filled.tolist()
        kinds = {real: self._rank.part(size, self.context.lanes, real, self._last == "pad") for real in set(reals)}
        parts = [kinds[real] for real in reals]
        if len(kinds) == 1:
            return parts, (starts[:, None] + parts[0].positions).ravel()
        return parts, np.concatenate([start + part.positions for start, part in zip(starts, parts, strict=True)])


class _Lanes:
    """This rank's lanes of a streaming pipeline. Only a pipeline of one lane ever ends."""

    def __init__(self, epoch: Epoch, stream: Streaming, cursors: Cursors, threads: int) -> None:
        self._epoch, self._threads = epoch, threads
        self._readers = [stream.open(lane, 0, cursor) for lane, cursor in zip(epoch.lanes, cursors, strict=True)]

    def read(self, step: int, count: int) -> tuple[Chunk | None, End | None]:
        epoch, lanes = self._epoch, self._epoch.context.lanes
        size = epoch.context.batches.size(step)
        width = size // lanes

        def read_lane(reader: Reader) -> tuple[Rows, Marks]:
            with epoch.context.turns.turn():
                return reader.read_from(count * width)

        reads = list(parallel_map(read_lane, self._readers, self._threads))
        got = min(len(rows) for rows, _ in reads)
        end = None
        if got < count * width:
            assert lanes == 1, "lanes ended unevenly"
            dropped = got % width if epoch.context.history.drop_last else 0
            end, count = End(self._readers[0].cursor[None], dropped), -(-(got - dropped) // width)
            if not count:
                return None, end
        starts = size * np.arange(count)
        parts, positions = epoch.layout(size, starts, np.minimum(got * lanes - starts, size))
        offsets, lane = np.divmod(positions, lanes)
        rows = Rows.concat([rows for rows, _ in reads]).take((lane - epoch.lanes.start) * got + offsets)
        edges = np.minimum(np.arange(count + 1) * width, got)
        return chunk_of(rows, step, parts, np.stack([marks(edges) for _, marks in reads], axis=1)), end


def chunk_of(rows: Rows, step: int, parts: list[Part], cursors: Cursors) -> Chunk:
    bounds = [0, *accumulate(len(part.positions) for part in parts)]
    ids = rows.columns.get("input_ids")
    return Chunk(
        rows, ChunkMetadata(step, parts, bounds, rows.origins, None if ids is None else lengths_of(ids), cursors)
    )
