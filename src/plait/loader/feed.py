"""An epoch's batches, ready to hand over: one thread reads chunks, another makes their batches."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain
from typing import Any, TypeVar

from plait.core import Traits
from plait.errors import DataError, PlaitError
from plait.io.cancel import shielded
from plait.loader.batches import Formatter, emptied
from plait.loader.chunk_sizer import ChunkSizer
from plait.loader.chunks import Chunk, ChunkMetadata, EpochEnd, read_chunks
from plait.loader.position import Position
from plait.loader.ranks import Part
from plait.loader.stats import Served
from plait.loader.tables import Table
from plait.ops.calls import function_name
from plait.runtime.executor import Executor
from plait.runtime.prefetch import Prefetcher

T = TypeVar("T")
Item = tuple[Any, Position]  # a batch, and where the loader stands once it has handed it over

# Batches are made in slabs, small enough to stay in the processor's cache and to hold the GIL only briefly.
_SLAB_BYTES = 4 * 2**20
_SLAB_STEPS = 128
_FILES_PER_SLAB, _MOST_SLABS = 8, 4  # mapped files are looked at after a slab or, if they are many, after several
_JOIN_SECONDS = 2.0  # then a thread that is stuck in a user's function is left behind
_new = tuple.__new__  # makes a NamedTuple in half the time that its class takes, which shows with small batches


class PaddingCollate:
    """A collate of plait's own, whose padding `stats()` counts."""

    def _check(self, traits: Traits) -> None:
        """Refuses a pipeline whose batches it would get wrong."""

    def _emptied(self, collated: Any) -> Any:
        """One of its own results, without the rows."""
        return emptied(collated)

    def counts(self, batch: Any) -> tuple[int, int]:
        """How many tokens padding `batch` would add, and how many it would cut."""
        raise NotImplementedError


class Feed:
    """Reads on from one position. It holds no reference to its loader, so that dropping the loader ends the threads."""

    def __init__(
        self,
        start: Position,
        stop: int | None,
        formatter: Formatter,
        collate: Callable[[Any], Any] | None,
        depth: int,
        first_steps: int,
    ) -> None:
        self.latest, self._formatter, self._collate = start, formatter, collate
        self.stop, self.handed = stop, 0
        start.epoch.runtime.restart()
        self._executor = Executor(0, start.epoch.runtime.executor)
        self.sizer = ChunkSizer(start.epoch, lambda: self.handed, first_steps)
        chunks = read_chunks(start.epoch, start.tick, start.cursors, stop, self.sizer, threaded=depth > 0)
        self.items = self._prefetched(self._slabs(self._prefetched(map(_alone, chunks), min(depth, 1))), depth)

    def close(self) -> None:
        self._executor.close(_JOIN_SECONDS)
        self.items = iter(())

    def _prefetched(self, groups: Iterator[Iterable[T]], depth: int) -> Iterator[T]:
        return Prefetcher(groups, depth, self._executor) if depth else chain.from_iterable(groups)

    def _slabs(self, chunks: Iterator[Chunk | EpochEnd]) -> Iterator[Iterable[Item | EpochEnd]]:
        for chunk in chunks:
            if isinstance(chunk, EpochEnd):
                yield [chunk]
                return
            yield from self._slabs_of(chunk)
            del chunk  # its blocks are not needed while the next is awaited

    def _slabs_of(self, chunk: Chunk) -> Iterator[Iterable[Item]]:
        """A slab that fails is made again step by step, so that the batches before a bad row are all handed over."""
        tables, metadata = chunk
        self.latest = self.latest._replace(served=Served(self.latest.served.total(), metadata))
        steps, start = len(metadata.parts), 0
        nbytes = sum(self._formatter.nbytes(table.rows) for table in tables)
        size = max(1, min(_SLAB_STEPS, steps * _SLAB_BYTES // max(1, nbytes)))
        makers, blocks = [self._maker(table, metadata) for table in tables], metadata.epoch.runtime.blocks
        together = size * min(1 + blocks.mapped_files // _FILES_PER_SLAB, _MOST_SLABS)
        while start < steps:
            stop, batches = min(start + together, steps), list[Any]()
            try:
                with blocks.watching():
                    for first in range(start, stop, size):
                        slab: list[Any] = [None] * min(size, stop - first)
                        for make in makers:
                            make(slab, first)
                        batches += slab
                    items = self._items(batches, metadata.parts[start:stop])
            except DataError:
                if together == 1:
                    raise
                size = together = 1
                continue
            yield items
            del items, batches, slab
            start = stop

    def _maker(self, table: Table, metadata: ChunkMetadata) -> Callable[[list[Any], int], None]:
        """Gives a function that puts the table's batches into a list of those from some step of the chunk on."""
        steps = table.steps.tolist()
        parts = [metadata.parts[step] for step in steps]
        bounds = [0, *accumulate(len(part.positions) for part in parts)]
        made = self._formatter.of(table.rows, parts, bounds, in_memory=not metadata.epoch.runtime.blocks.mapped_files)

        def make(batches: list[Any], start: int) -> None:
            first, last = bisect_left(steps, start), bisect_left(steps, start + len(batches))
            with metadata.epoch.context.locate_errors(table.rows, bounds[first]):
                for step, batch in zip(steps[first:last], made(first, last) if last > first else (), strict=True):
                    batches[step - start] = batch

        return make

    def _items(self, batches: list[Any], parts: list[Part]) -> Iterator[Item]:
        epoch, tick, _, (before, chunk, steps, padded, cut), passes = self.latest
        assert chunk is not None
        for batch, part in zip(batches, parts, strict=True):
            if self._collate is not None:
                with shielded():
                    batch, (more_padded, more_cut) = _collated(self._collate, batch, part, epoch.history.step_at(tick))
                padded, cut = padded + more_padded, cut + more_cut
            elif not part.size:
                batch = emptied(batch)
            tick, steps = tick + 1, steps + 1
            served = _new(Served, (before, chunk, steps, padded, cut))
            self.latest = position = _new(Position, (epoch, tick, chunk.cursors[steps], served, passes))
            yield batch, position


def _collated(collate: Callable[[Any], Any], batch: Any, part: Part, step: int) -> tuple[Any, tuple[int, int]]:
    """The batch, and the tokens that were padded and cut."""
    try:
        inner = getattr(collate, "__wrapped__", collate)  # plait.torch.to_device wraps one
        if not isinstance(inner, PaddingCollate):
            return collate(batch if part.size else emptied(batch)), (0, 0)
        # An empty list shows no type, so an empty part is padded while it still has its stand-in row.
        return (collate(batch), inner.counts(batch)) if part.size else (inner._emptied(collate(batch)), (0, 0))
    except Exception as error:
        error_class = type(error) if isinstance(error, PlaitError) else PlaitError
        reason = error if isinstance(error, PlaitError) else f"{type(error).__name__}: {error}"
        if isinstance(error, KeyError) and error.args == (0,):
            reason = f"{reason}. It gets a dict of columns, and not a list of rows."
        raise error_class(f"collate ({function_name(collate)}) failed at step {step}: {reason}") from error


def _alone(item: T) -> list[T]:
    return [item]
