"""Which row of a source stands at each position of a pass.

Position p belongs to lane p % lanes, at offset p // lanes. The blocks are permuted, that order is cut into
one range for each lane, and each range into windows, which are permuted one by one. So a lane needs only the
few blocks of its window, and no block that another lane needs, except at its two ends.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from plait.order.grouping import groups, offsets_of, ranges
from plait.order.hashing import Ints, hashes, key_of, permutation


def _cut(total: Any, parts: int, index: Any) -> Any:
    """Where part `index` starts when `total` is cut evenly. The first parts get the odd rows."""
    return index * (total // parts) + np.minimum(index, total % parts)


def _part_at(total: Ints, parts: int, offset: Ints) -> Ints:
    """The inverse of `_cut`."""
    size, odd = np.divmod(total, parts)
    part: Ints = np.maximum(offset // (size + 1), (offset - odd) // size)
    return part


class SourceOrder:
    def __init__(self, bounds: Ints, lanes: int, window: int | None, key: int) -> None:
        """`bounds` are the row numbers at which blocks start and end. No `window` means file order."""
        self._bounds, self._lanes, self._key = bounds, lanes, key
        self._shuffled = window is not None
        self.size = int(bounds[-1] - bounds[0])
        self.pooled = window is not None and self.size <= window
        self.window_rows = max(1, (window or 0) // lanes, self.size // max(1, len(bounds) - 1))
        self._windows = max(1, -(-(self.size // lanes) // self.window_rows))  # in each lane
        # Lanes cross from one pass to the next at slightly different steps, so several are live at once.
        self._pool = lru_cache(2)(self._pool_of)
        self._blocks = lru_cache(4)(self._blocks_of)
        self._window = lru_cache(2 * lanes)(self._window_of)

    def rows(self, passes: Ints, positions: Ints) -> Ints:
        if self.pooled:
            return self._pooled_rows(passes, positions) + int(self._bounds[0])
        offsets, lanes = np.divmod(positions, self._lanes)
        if not self._shuffled:
            in_file_order: Ints = self._bounds[0] + _cut(self.size, self._lanes, lanes) + offsets
            return in_file_order
        rows = np.empty_like(positions)
        windows = self._window_at(lanes, offsets) * self._lanes + lanes
        for label, where in groups(passes * (self._windows * self._lanes) + windows):
            rest, lane = divmod(label, self._lanes)
            start, window = self._window(*divmod(rest, self._windows), lane)
            rows[where] = window[offsets[where] - start]
        return rows

    def spans(self, positions: Ints, ahead: Ints) -> tuple[Ints, Ints]:
        """The stretch of the block order that the windows from each position to `ahead` rows on cover."""
        offsets, lanes = np.divmod(positions, self._lanes)
        start, size = _cut(self.size, self._lanes, lanes), self._lane_size(lanes)
        first = self._window_at(lanes, offsets)
        last = self._window_at(lanes, np.minimum(offsets + ahead, size - 1))
        return start + _cut(size, self._windows, first), start + _cut(size, self._windows, last + 1)

    def blocks(self, pass_: int, start: int, stop: int) -> Ints:
        """The blocks in a stretch of a pass's block order."""
        order, offsets = self._blocks(pass_ if self._shuffled else 0)
        return order[offsets.searchsorted(start, "right") - 1 : offsets.searchsorted(stop)]

    def _lane_size(self, lane: Any) -> Any:
        return self.size // self._lanes + (lane < self.size % self._lanes)

    def _window_at(self, lanes: Ints, offsets: Ints) -> Ints:
        return _part_at(self._lane_size(lanes), self._windows, offsets)

    def _pooled_rows(self, passes: Ints, positions: Ints) -> Ints:
        first, last = int(passes.min()), int(passes.max())
        if first == last:
            return self._pool(first)[positions]
        if last - first == 1:
            return np.where(passes == first, self._pool(first)[positions], self._pool(last)[positions])
        # A tiny source goes through thousands of passes in one read.
        distinct, which = np.unique(passes, return_inverse=True)
        rows: Ints = permutation(hashes(self._key, distinct)[:, None], self.size)[which, positions]
        return rows

    def _pool_of(self, pass_: int) -> Ints:
        return permutation(hashes(self._key, np.array([pass_])), self.size)

    def _blocks_of(self, pass_: int) -> tuple[Ints, Ints]:
        count = len(self._bounds) - 1
        order = permutation(key_of(self._key, "blocks", pass_), count) if self._shuffled else np.arange(count)
        return order, offsets_of(np.diff(self._bounds)[order])

    def _window_of(self, pass_: int, window: int, lane: int) -> tuple[int, Ints]:
        """The lane offset at which a window starts, and its rows in their shuffled order."""
        first, after = (int(_cut(self._lane_size(lane), self._windows, window + i)) for i in (0, 1))
        start = int(_cut(self.size, self._lanes, lane)) + first
        stop = start + after - first
        order, offsets = self._blocks(pass_)
        low, high = offsets.searchsorted(start, "right") - 1, offsets.searchsorted(stop)
        edges = np.clip(offsets[low : high + 1], start, stop)
        rows = ranges(self._bounds[order[low:high]] + edges[:-1] - offsets[low:high], np.diff(edges))
        return first, rows[permutation(key_of(self._key, "window", pass_, lane, window), len(rows))]
