"""An epoch's batches, ready to hand over: one thread reads chunks, another makes their batches."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from plait.core.protocols import Cursors
from plait.errors import DataError, PlaitError
from plait.loader.batches import Formatter, emptied
from plait.loader.epoch import Chunk, ChunkMetadata, End, Epoch
from plait.loader.ranks import Part
from plait.loader.stats import Counters, tally_of
from plait.rows.table import Rows
from plait.runtime.prefetch import Prefetcher
from plait.steps.map import function_name
from plait.tools.pad import Pad

T = TypeVar("T")

# Batches are made in slabs, small enough to stay in the processor's cache and to hold the GIL only briefly.
_SLAB_BYTES = 4 * 2**20
_SLAB_STEPS = 128
_JOIN_SECONDS = 2.0  # then a thread that is stuck in a user's function is left behind


class Entry(NamedTuple):
    """A chunk's ledger, and its statistics, added up off the training thread."""

    ledger: ChunkMetadata
    tally: Counters


Item = tuple[Any, Entry, tuple[int, int] | None]  # a batch, its chunk, and the tokens that Pad added and cut


class Feed:
    """Holds no reference to its loader, so that dropping the loader ends the threads."""

    def __init__(
        self,
        epoch: Epoch,
        step: int,
        cursors: Cursors,
        stop: int | None,
        formatter: Formatter,
        collate: Callable[[Any], Any] | None,
        prefetch: int,
    ) -> None:
        self._epoch, self._formatter, self._collate = epoch, formatter, collate
        self.pid = os.getpid()
        self.handed = 0
        chunks = epoch.chunks(step, cursors, stop, lambda: self.handed, threads=prefetch > 0)
        self._threads: list[Prefetcher[Any]] = []
        chunks = self._ahead(map(_alone, chunks), min(prefetch, 1), "read")
        self.items = self._ahead(self._slabs(chunks), prefetch, "batch")

    def close(self) -> None:
        if self.pid != os.getpid():
            return
        for thread in self._threads:
            thread.stop()
        self._epoch.context.close()
        for thread in self._threads:
            thread.join(_JOIN_SECONDS)
        self._threads, self.items = [], iter(())

    def _ahead(self, runs: Iterator[Iterable[T]], depth: int, name: str) -> Iterator[T]:
        if not depth:
            return chain.from_iterable(runs)
        self._threads.append(Prefetcher(runs, depth, f"plait-{name}"))
        return self._threads[-1]

    def _slabs(self, chunks: Iterator[Chunk | End]) -> Iterator[Iterable[Item | End]]:
        for chunk in chunks:
            if isinstance(chunk, End):
                yield [chunk]
                return
            yield from self._slabs_of(*chunk)
            del chunk  # its blocks are not needed while the next is awaited

    def _slabs_of(self, rows: Rows, ledger: ChunkMetadata) -> Iterator[Iterable[Item]]:
        """A slab that fails is made again step by step, so that the batches before a bad row are all handed over."""
        steps, start = len(ledger.parts), 0
        entry = Entry(ledger, tally_of(self._epoch, ledger, steps))
        size = max(1, min(_SLAB_STEPS, steps * _SLAB_BYTES // max(1, rows.nbytes)))
        batches = self._formatter.of(rows, ledger.parts, ledger.bounds)
        while start < steps:
            stop = min(start + size, steps)
            try:
                with self._epoch.context.locate_errors(rows, ledger.bounds[start]):
                    items = self._items(batches(start, stop), entry, start)
            except DataError:
                if size == 1:
                    raise
                size = 1
                continue
            yield items
            del items
            start = stop

    def _items(self, made: list[Any], entry: Entry, start: int) -> Iterable[Item]:
        ledger = entry.ledger
        batches = zip(made, ledger.parts[start : start + len(made)], strict=True)
        if self._collate is None:
            return [(batch if part.size else emptied(batch), entry, None) for batch, part in batches]
        return (self._collated(*pair, entry, step) for step, pair in enumerate(batches, ledger.first_step + start))

    def _collated(self, batch: Any, part: Part, entry: Entry, step: int) -> Item:
        collate = self._collate
        assert collate is not None
        try:
            pad = getattr(collate, "__wrapped__", collate)  # plait.torch.to_device wraps one
            if not isinstance(pad, Pad):
                return collate(batch if part.size else emptied(batch)), entry, None
            # An empty list shows no type, so an empty part is padded while it still has its stand-in row.
            return (collate(batch), entry, pad.counts(batch)) if part.size else (emptied(collate(batch)), entry, None)
        except Exception as error:
            kind = type(error) if isinstance(error, PlaitError) else PlaitError
            reason = error if isinstance(error, PlaitError) else f"{type(error).__name__}: {error}"
            raise kind(f"collate ({function_name(collate)}) failed at step {step}: {reason}") from error


def _alone(item: T) -> list[T]:
    return [item]
