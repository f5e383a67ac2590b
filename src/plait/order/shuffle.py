"""Which row of a source stands at each position of a pass.

Position p belongs to lane p % lanes, at offset p // lanes. The blocks are permuted, that order is cut into one range
for each lane, and each range into windows, which are permuted one by one. So a lane needs only the few blocks of its
window, and no block that another lane needs, except at its two ends.
"""

from __future__ import annotations

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from plait.order.grouping import groups, offsets_of, ranges, side_by_side
from plait.order.hashing import Ints, hashes, key_of, permutation


class Visit(NamedTuple):
    """What one read took from one lane of one pass."""

    pass_: int
    lane: int
    rows: int
    last_offset: int


Window = tuple[int, int, int]  # its pass, its lane, and its number in that lane


def lane_size(size: int, lane: int, lanes: int) -> int:
    """How many of so many positions are a lane's."""
    return size // lanes + (lane < size % lanes)


def _cut(total: int, parts: int, index: int) -> int:
    """Where part `index` starts when `total` is cut evenly. The first parts get the leftover rows."""
    return index * (total // parts) + min(index, total % parts)


def _part_at(total: int, parts: int, offset: int) -> int:
    """The inverse of `_cut`."""
    size, odd = divmod(total, parts)
    return max(offset // (size + 1), (offset - odd) // size if size else 0)


def block_order(key: int, pass_: int, count: int, files: Ints | None) -> Ints:
    """A pass's order of so many blocks. With `files`, the edges of their runs, each file's blocks stay as they lie."""
    if files is None:
        return permutation(key_of(key, "blocks", pass_), count)
    order = permutation(key_of(key, "files", pass_), len(files) - 1)
    return ranges(files[order], np.diff(files)[order])


class SourceOrder:
    def __init__(self, bounds: Ints, files: Ints | None, lanes: int, window: int | None, key: int) -> None:
        """`bounds` are the row numbers at which blocks start and end. No `window` means file order."""
        self._bounds, self._files, self._lanes, self._key = bounds, files, lanes, key
        self._shuffled = window is not None
        self._size = size = int(bounds[-1] - bounds[0])
        self.pooled = len(bounds) <= 2 if window is None else size <= window  # every lane needs every block
        self.window_rows = max(1, (window or 0) // lanes, size // max(1, len(bounds) - 1))
        self._windows = max(1, -(-(size // lanes) // self.window_rows))  # in each lane
        # Lanes cross from one pass to the next at slightly different steps, so several are live at once.
        self._pool = lru_cache(2)(self._pool_of)
        self._blocks = lru_cache(4)(self._blocks_of)
        self._in_hand: dict[int, tuple[Window, Ints]] = {}  # each lane's latest window and its order

    def start(self, pass_: int, lane: int) -> int:
        """Where a lane's range begins in a pass. The lane after the last gives the pass's end."""
        return _cut(self._size, self._lanes, lane)

    def lane_size(self, pass_: int, lane: int) -> int:
        return self.start(pass_, lane + 1) - self.start(pass_, lane)

    def locate(self, passes: Ints, positions: Ints) -> tuple[Ints, Ints, list[Visit]]:
        """The block and the row at each position."""
        if self.pooled:
            rows = self._pooled_rows(passes, positions) + int(self._bounds[0])
            return self._bounds[1:].searchsorted(rows, "right"), rows, []
        places, visits = self._places(passes, positions)
        blocks, rows = np.empty_like(places), np.empty_like(places)
        one_pass = visits[0].pass_ == visits[-1].pass_
        for pass_, where in [(visits[0].pass_, slice(None))] if one_pass else groups(passes):
            order, offsets, shifts = self._blocks(pass_ if self._shuffled else 0)
            turn = offsets[1:].searchsorted(places[where], "right")
            blocks[where], rows[where] = order[turn], places[where] + shifts[turn]
        return blocks, rows, visits

    def stretch(self, pass_: int, lane: int, first: int, last: int) -> tuple[int, int]:
        """The part of the block order under the windows that hold a lane's offsets from `first` to `last`."""
        size, start = self.lane_size(pass_, lane), self.start(pass_, lane)
        low, high = _part_at(size, self._windows, first), _part_at(size, self._windows, min(last, size - 1))
        return start + _cut(size, self._windows, low), start + _cut(size, self._windows, high + 1)

    def blocks(self, pass_: int, start: int, stop: int) -> list[int]:
        """The blocks under a stretch of a pass's block order."""
        order, offsets, _ = self._blocks(pass_ if self._shuffled else 0)
        low, high = offsets.searchsorted((start + 1, stop)).tolist()
        return list(order[low - 1 : high].tolist())

    def _places(self, passes: Ints, positions: Ints) -> tuple[Ints, list[Visit]]:
        """Where each position's row lies in its pass's block order, and the visits, oldest pass first."""
        offsets = positions // self._lanes
        order, lanes = side_by_side((passes - offsets) * self._lanes + positions)
        offsets, starts = offsets[order], [where.start for _, where in lanes]
        lows, highs = (extreme.reduceat(offsets, starts).tolist() for extreme in (np.minimum, np.maximum))
        visits, cuts = [], []
        for (label, where), low, high in zip(lanes, lows, highs, strict=True):
            pass_, lane = divmod(label, self._lanes)
            size = self.lane_size(pass_, lane)
            visits.append(Visit(pass_, lane, where.stop - where.start, high))
            for number in range(_part_at(size, self._windows, low), _part_at(size, self._windows, high) + 1):
                start = _cut(size, self._windows, number)
                cuts.append(((pass_, lane, number), slice(max(0, low - start), high + 1 - start)))
        orders = self._orders_of({window for window, _ in cuts})
        joined = np.concatenate([orders[window][cut] for window, cut in cuts])  # each visit's, from low to high
        shifts = offsets_of(np.subtract(highs, lows) + 1)[:-1] - lows
        places = np.empty_like(offsets)
        places[order] = joined[offsets + shifts.repeat([visit.rows for visit in visits])]
        return places, sorted(visits)

    def _orders_of(self, windows: set[Window]) -> dict[Window, Ints]:
        """Each window's places in the block order, permuted. Those of one size are made together."""
        orders: dict[Window, Ints] = {}
        new: dict[int, list[tuple[Window, int]]] = defaultdict(list)
        for window in windows:
            pass_, lane, number = window
            if (latest := self._in_hand.get(lane)) and latest[0] == window:
                orders[window] = latest[1]
            else:
                size = self.lane_size(pass_, lane)
                start, stop = _cut(size, self._windows, number), _cut(size, self._windows, number + 1)
                new[stop - start].append((window, start + self.start(pass_, lane)))
        for size, alike in new.items():
            keys = np.array([[key_of(self._key, "window", *window)] for window, _ in alike], np.uint64)
            places = permutation(keys, size) if self._shuffled else np.arange(size)
            starts = np.array([[start] for _, start in alike])
            orders.update(zip((window for window, _ in alike), places + starts, strict=True))
        for window in sorted(windows):
            self._in_hand[window[1]] = window, orders[window]
        return orders

    def _pooled_rows(self, passes: Ints, positions: Ints) -> Ints:
        if not self._shuffled:
            offsets, lanes = np.divmod(positions, self._lanes)
            rows: Ints = lanes * (self._size // self._lanes) + np.minimum(lanes, self._size % self._lanes) + offsets
            return rows
        first, last = int(passes.min()), int(passes.max())
        if first == last:
            return self._pool(first)[positions]
        if last - first == 1:
            return np.where(passes == first, self._pool(first)[positions], self._pool(last)[positions])
        # A tiny source goes through thousands of passes in one read.
        distinct, which = np.unique(passes, return_inverse=True)
        rows = permutation(hashes(self._key, distinct)[:, None], self._size)[which, positions]
        return rows

    def _pool_of(self, pass_: int) -> Ints:
        return permutation(hashes(self._key, np.array([pass_])), self._size)

    def _blocks_of(self, pass_: int) -> tuple[Ints, Ints, Ints]:
        """A pass's block order, the place at which each block starts in it, and from a place there to its row."""
        count = len(self._bounds) - 1
        order = block_order(self._key, pass_, count, self._files) if self._shuffled else np.arange(count)
        offsets = offsets_of(np.diff(self._bounds)[order])
        return order, offsets, self._bounds[order] - offsets[:-1]
