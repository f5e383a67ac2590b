"""How many steps to read at once. A long chunk spreads its fixed cost; a short one reads little in vain."""

from __future__ import annotations

import time
from collections.abc import Callable

from plait.loader.epoch import Epoch

# A chunk grows until it reaches one of these. Each reader of a source adds a fixed cost, and so raises the limits.
_MOST_STEPS = 4096
_MOST_ROWS = 2**16
_MOST_BYTES, _BYTES_PER_READER = 24 * 2**20, 3 * 2**20
_MOST_SECONDS = 0.04
_LEAD = 32  # it also stops growing once the caller takes this many times as long to use it as it took to read


class ChunkSizer:
    def __init__(self, epoch: Epoch, handed: Callable[[], int], first: int) -> None:
        """`handed` tells how many batches the caller has taken. It starts with `first` steps."""
        context, self._handed = epoch.context, handed
        by_lane = epoch.pipeline.traits.packed or not epoch.indexed  # whether each lane adds to a chunk's fixed cost
        readers = len(context.sources) * (len(epoch.lanes) if by_lane else 1)
        self._runtime, self._made = context.runtime, context.runtime.made_bytes
        self._most_rows = _MOST_ROWS * max(1, len(context.sources) // 25)
        affordable = max(context.runtime.blocks.memory / 8, _BYTES_PER_READER)
        self._most_bytes = min(_MOST_BYTES + _BYTES_PER_READER * readers, affordable)
        self._steps = self._wanted = self._first = first  # of the last chunk, and of the next
        self.most = first  # the steps that fit in a chunk, as far as is known
        self._began, self._taken = time.perf_counter(), 0
        self._seconds, self._quickest = 0.0, float("inf")

    def begin(self) -> int:
        """The steps of the chunk that starts now."""
        now, taken = time.perf_counter(), self._handed()
        enough = _LEAD * self._seconds * (taken - self._taken) / max(now - self._began, 1e-9)
        # Reading ahead grows with use, so that a first batch, a resume or a peek does little work.
        steps, self._taken = min(self._wanted, max(self._steps, int(enough)), 8 * taken + self._first), taken
        self._began = now
        return steps

    def end(self, steps: int, rows: int, size: float) -> None:
        """The chunk had so many steps, which kept so many rows and bytes alive."""
        # Rows may have been far larger on their way, as when pictures are decoded, mixed and then made small.
        size, self._made = max(size, self._runtime.made_bytes - self._made), self._runtime.made_bytes
        self._steps, self._seconds = steps, time.perf_counter() - self._began
        # The quickest chunk so far is nearly all fixed cost. Chunks grow until that is a small part of their time.
        seconds, quickest = self._seconds, min(self._quickest, self._seconds)
        growth = 4 if seconds < 2 * quickest else 2 if seconds < _MOST_SECONDS + 8 * quickest else 1
        self.most = max(1, int(min(_MOST_STEPS, steps * self._most_rows / rows, steps * self._most_bytes / (size + 1))))
        self._wanted, self._quickest = min(self.most, steps * growth), quickest
