"""Which tokens stand in each row of an indexed `pack`.

A pass permutes the blocks, groups them into windows, and permutes the documents within each window. The passes, end to
end, are the stream, and a token's place is its number there. The blocks' totals find the window under any place, so
only that window's lengths are ever read.

The stream is served in rounds, and each round is cut into one range for each lane. A round is a pass. With 3 lanes and
passes of 10 tokens, the lanes take turns at the leftover token:

    lane 0    0 1 2 3   17 18 19      24 25 26
    lane 1    4 5 6     10 11 12 13   27 28 29
    lane 2    7 8 9     14 15 16      20 21 22 23

A pass that is too short to give each lane a row would be cut to shreds. Then a round is one row for each lane.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from plait.order.grouping import offsets_of, ranges
from plait.order.hashing import Ints, key_of, permutation
from plait.order.mixer import NEVER
from plait.order.shuffle import block_order


class Stretches(NamedTuple):
    """Ranges of the stream."""

    which: Ints  # the request that each one answers, in ascending order
    starts: Ints
    stops: Ints


class LaneCuts:
    """Where each lane's tokens lie in the stream."""

    def __init__(self, tokens: int, times: int | None, lanes: int, length: int, rows: int | None) -> None:
        """A pass has so many `tokens`. A finite stream is `times` passes, and is cut into `rows` rows of `length`."""
        self._lanes, self._length, self._rows = lanes, length, rows
        self._round = max(tokens, lanes * length)
        self._end = NEVER if times is None else tokens * times
        self._last_round = max(0, self._end // self._round - 1)

    def stretches(self, lanes: Ints, starts: Ints, stops: Ints) -> Stretches:
        """For each request, the tokens of a lane from one offset to another. Those past the stream's end are left out.

        Past the end of a finite lane come the next lane's tokens, which follow them in the stream.
        """
        first, last = (
            np.minimum((offsets * self._lanes + lanes) // self._round, self._last_round)
            for offsets in (starts, stops - 1)
        )
        counts = last - first + 1
        which, rounds = np.arange(len(lanes)).repeat(counts), ranges(first, counts)
        lanes, begins = lanes[which], rounds * self._round
        before, after = ((each - lanes + self._lanes - 1) // self._lanes for each in (begins, begins + self._round))
        places = begins + self._cut(self._round, (lanes - begins) % self._lanes)
        if self._rows is not None:
            # The last round has all that is left, and brings each lane's total to a whole number of rows.
            whole_rows = begins + self._cut(self._rows, lanes) * self._length - self._cut(begins, lanes)
            places = np.where(rounds == self._last_round, whole_rows, places)
        low = places - before + np.maximum(starts[which], before)
        high = np.minimum(places - before + np.where(rounds == last[which], stops[which], after), self._end)
        real = low < high
        return Stretches(which[real], low[real], high[real])

    def sizes(self, lanes: Ints) -> Ints | int:
        """The tokens in each of these lanes."""
        rows = self._rows
        return NEVER if rows is None else (self._cut(rows, lanes + 1) - self._cut(rows, lanes)) * self._length

    def _cut(self, total: Any, lanes: Ints) -> Ints:
        """What the lanes before each of these get, when `total` is dealt out in turn."""
        before: Ints = lanes * (total // self._lanes) + np.minimum(lanes, total % self._lanes)
        return before


class Window(NamedTuple):
    pass_: int
    number: int
    start: int  # with `stop`, its places in the stream
    stop: int


class TokenOrder:
    def __init__(self, tokens: Ints, files: Ints | None, rows: int, lanes: int, window: int | None, key: int) -> None:
        """The blocks have these `tokens`, and so many `rows` in all. No `window` means file order."""
        self._tokens, self._total, self._key, self._shuffled = tokens, int(tokens.sum()), key, window is not None
        self._files = files
        count = max(1, int(np.count_nonzero(tokens)))
        self.pooled = count == 1 if window is None else rows <= window  # every lane needs every block
        self._width = count if self.pooled else max(1, -(-(window or 0) * count // (lanes * rows)))  # in blocks
        self.window_tokens = self._total * self._width // count  # on average
        self._blocks = lru_cache(2)(self._blocks_of)

    def windows(self, first_pass: int, start: int, stop: int) -> Iterator[Window]:
        """Those that have tokens in a range of the stream. `first_pass` is the number of the stream's first pass."""
        while start < stop:
            passes, within = divmod(start, self._total)
            offsets = self._blocks(first_pass + passes if self._shuffled else 0)[1]
            number = int(offsets.searchsorted(within, "right")) - 1
            low, start = (offsets[number : number + 2] + (start - within)).tolist()
            yield Window(first_pass + passes, number, low, start)

    def blocks(self, window: Window) -> Ints:
        order = self._blocks(window.pass_ if self._shuffled else 0)[0]
        return order[window.number * self._width : (window.number + 1) * self._width]

    def documents(self, window: Window, count: int) -> Ints | slice:
        """The order of the documents of a window's blocks."""
        key = key_of(self._key, "documents", window.pass_, window.number)
        return permutation(key, count) if self._shuffled else slice(None)

    def _blocks_of(self, pass_: int) -> tuple[Ints, Ints]:
        """A pass's order of the blocks that have tokens, and the place in the pass at which each window starts."""
        count = len(self._tokens)
        order = block_order(self._key, pass_, count, self._files) if self._shuffled else np.arange(count)
        tokens = self._tokens[order]
        if not tokens.all():
            order, tokens = order[tokens > 0], tokens[tokens > 0]
        return order, np.append(offsets_of(tokens)[: -1 : self._width], self._total)


class Recut:
    """Like `LaneCuts`, for what is left of a finite stream after a change: some runs of it, cut into `rows` rows."""

    def __init__(self, runs: Ints, lanes: int, length: int, rows: int) -> None:
        """`runs` are (start, stop) pairs, in order."""
        self._starts, self._offsets = runs[:, 0], offsets_of(runs[:, 1] - runs[:, 0])
        self._edges = length * offsets_of((rows - np.arange(lanes) + lanes - 1) // lanes)  # of the lanes

    def stretches(self, lanes: Ints, starts: Ints, stops: Ints) -> Stretches:
        offsets = self._offsets
        starts, stops = (np.minimum(self._edges[lanes] + each, offsets[-1]) for each in (starts, stops))
        first = offsets.searchsorted(starts, "right") - 1
        counts = np.where(starts < stops, offsets.searchsorted(stops) - first, 0)
        which, runs = np.arange(len(lanes)).repeat(counts), ranges(first, counts)
        low, high = np.maximum(starts[which], offsets[runs]), np.minimum(stops[which], offsets[runs + 1])
        shifts = self._starts[runs] - offsets[runs]
        return Stretches(which, low + shifts, high + shifts)

    def sizes(self, lanes: Ints) -> Ints:
        sizes: Ints = self._edges[lanes + 1] - self._edges[lanes]
        return sizes
