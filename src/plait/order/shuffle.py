"""Which row of a source stands at each position of a pass.

Position p belongs to lane p % lanes, at offset p // lanes. The blocks are permuted, that order is cut into one range
for each lane, and each range into windows, which are permuted one by one. So a lane needs only the few blocks of its
window, and no block that another lane needs, except at its two ends.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from plait.order.grouping import groups, offsets_of
from plait.order.hashing import Ints, hashes, key_of, permutation


class Visit(NamedTuple):
    """What one read took from one lane of one pass."""

    pass_: int
    lane: int
    rows: int
    last_offset: int


def lane_size(size: int, lane: int, lanes: int) -> int:
    """How many of so many positions are a lane's."""
    return size // lanes + (lane < size % lanes)


def _cut(total: int, parts: int, index: int) -> int:
    """Where part `index` starts when `total` is cut evenly. The first parts get the odd rows."""
    return index * (total // parts) + min(index, total % parts)


def _part_at(total: int, parts: int, offset: int) -> int:
    """The inverse of `_cut`."""
    size, odd = divmod(total, parts)
    return max(offset // (size + 1), (offset - odd) // size if size else 0)


class SourceOrder:
    def __init__(self, bounds: Ints, lanes: int, window: int | None, key: int) -> None:
        """`bounds` are the row numbers at which blocks start and end. No `window` means file order."""
        self._bounds, self._lanes, self._key = bounds, lanes, key
        self._shuffled = window is not None
        self._size = size = int(bounds[-1] - bounds[0])
        self.pooled = len(bounds) <= 2 if window is None else size <= window  # every lane needs every block
        self.window_rows = max(1, (window or 0) // lanes, size // max(1, len(bounds) - 1))
        self._windows = max(1, -(-(size // lanes) // self.window_rows))  # in each lane
        # Lanes cross from one pass to the next at slightly different steps, so several are live at once.
        self._pool = lru_cache(2)(self._pool_of)
        self._blocks = lru_cache(4)(self._blocks_of)
        self._windows_in_hand: dict[int, tuple[tuple[int, int], Ints]] = {}  # by lane

    def lane_size(self, lane: int) -> int:
        return lane_size(self._size, lane, self._lanes)

    def rows(self, passes: Ints, positions: Ints) -> tuple[Ints, list[Visit]]:
        if self.pooled:
            return self._pooled_rows(passes, positions) + int(self._bounds[0]), []
        rows, visits = np.empty_like(positions), []
        all_offsets = positions // self._lanes
        for label, where in groups((passes - all_offsets) * self._lanes + positions):
            pass_, lane = divmod(label, self._lanes)
            offsets, size = all_offsets[where], self.lane_size(lane)
            highest = int(offsets.max())
            first, last = _part_at(size, self._windows, int(offsets.min())), _part_at(size, self._windows, highest)
            windows = [self._window(pass_, lane, window) for window in range(first, last + 1)]
            offsets -= _cut(size, self._windows, first)
            rows[where] = (windows[0] if first == last else np.concatenate(windows))[offsets]
            visits.append(Visit(pass_, lane, len(where), highest))
        return rows, visits

    def stretch(self, lane: int, first: int, last: int) -> tuple[int, int]:
        """The part of the block order under the windows that hold a lane's offsets from `first` to `last`."""
        size, start = self.lane_size(lane), _cut(self._size, self._lanes, lane)
        low, high = _part_at(size, self._windows, first), _part_at(size, self._windows, min(last, size - 1))
        return start + _cut(size, self._windows, low), start + _cut(size, self._windows, high + 1)

    def blocks(self, pass_: int, start: int, stop: int) -> list[tuple[int, int, int]]:
        """A stretch of a pass's block order, as (block, first row, row after the last)."""
        order, offsets = self._blocks(pass_ if self._shuffled else 0)
        low, high = offsets.searchsorted((start + 1, stop)).tolist()
        edges, blocks = offsets[low - 1 : high + 1].tolist(), order[low - 1 : high]
        shifts = (self._bounds[blocks] - offsets[low - 1 : high]).tolist()
        edges[0], edges[-1] = start, stop
        return [(block, edges[i] + shifts[i], edges[i + 1] + shifts[i]) for i, block in enumerate(blocks.tolist())]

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

    def _blocks_of(self, pass_: int) -> tuple[Ints, Ints]:
        count = len(self._bounds) - 1
        order = permutation(key_of(self._key, "blocks", pass_), count) if self._shuffled else np.arange(count)
        return order, offsets_of(np.diff(self._bounds)[order])

    def _window(self, pass_: int, lane: int, window: int) -> Ints:
        """A window's rows in their order."""
        held = self._windows_in_hand.get(lane)
        if held is not None and held[0] == (pass_, window):
            return held[1]
        offset = _cut(self.lane_size(lane), self._windows, window)
        blocks = self.blocks(pass_, *self.stretch(lane, offset, offset))
        rows = np.concatenate([np.arange(start, stop) for _, start, stop in blocks])
        if self._shuffled:
            rows = rows[permutation(key_of(self._key, "window", pass_, lane, window), len(rows))]
        self._windows_in_hand[lane] = (pass_, window), rows
        return rows
