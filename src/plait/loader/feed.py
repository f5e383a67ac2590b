"""An epoch's batches, ready to hand over: one thread reads chunks, another makes their batches."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from plait.collate import Pad
from plait.errors import PlaitError
from plait.loader.epoch import Chunk, End, Epoch, Ledger
from plait.loader.formats import Formatter, emptied
from plait.loader.prefetch import Ahead
from plait.loader.ranks import Part
from plait.loader.stats import Tally, tally_of
from plait.steps.map import function_name
from plait.steps.protocol import Cursors

# Batches are made in runs, small enough to stay in the processor's cache and to hold the GIL only briefly.
_RUN_BYTES = 2 * 2**20
_RUN_STEPS = 64
_JOIN_SECONDS = 2.0  # then a thread that is stuck in a user's function is left behind


class Entry(NamedTuple):
    """A chunk's ledger, and its statistics, added up off the training thread."""

    ledger: Ledger
    tally: Tally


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
        # Reading ahead grows with use, so that a first batch, a resume or a peek does little work.
        chunks: Iterator[Chunk | End] = epoch.chunks(step, cursors, stop, lambda: 8 * self.handed + 1)
        self._threads: list[Ahead[Any]] = []
        self.items: Iterator[Item | End]
        if prefetch:
            reader = Ahead(map(lambda chunk: [chunk], chunks), 1, "plait-read")  # noqa: C417 (keeps no chunk alive)
            self.items = Ahead(self._runs(reader), prefetch, "plait-batch")
            self._threads = [reader, self.items]
        else:
            self.items = chain.from_iterable(self._runs(chunks))

    def close(self) -> None:
        if self.pid != os.getpid():
            return
        for thread in self._threads:
            thread.stop()
        self._epoch.run.close()
        for thread in self._threads:
            thread.join(_JOIN_SECONDS)
        self._threads, self.items = [], iter(())

    def _runs(self, chunks: Iterator[Chunk | End]) -> Iterator[Iterable[Item | End]]:
        for chunk in chunks:
            if isinstance(chunk, End):
                yield [chunk]
                return
            steps = len(chunk.ledger.parts)
            entry = Entry(chunk.ledger, tally_of(self._epoch, chunk.ledger, steps))
            size = max(1, min(_RUN_STEPS, steps * _RUN_BYTES // max(1, chunk.rows.nbytes)))
            for start in range(0, steps, size):
                yield self._items(chunk, entry, start, min(start + size, steps))
            del chunk

    def _items(self, chunk: Chunk, entry: Entry, start: int, stop: int) -> Iterable[Item]:
        ledger = chunk.ledger
        first = ledger.bounds[start]
        rows, bounds = chunk.rows.slice(first, ledger.bounds[stop]), ledger.bounds[start : stop + 1]
        parts = ledger.parts[start:stop]
        batches = zip(self._formatter.batches(rows, parts, [bound - first for bound in bounds]), parts, strict=True)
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
