"""Where, among rows in order, a source begins another pass. Ops that rearrange rows keep the passes apart there."""

from __future__ import annotations

import numpy as np

from plait.order.grouping import sort_labels
from plait.order.hashing import Ints
from plait.rows import Origins

_NONE = np.empty(0, np.int64)
_MOST_PASSES = 2  # a source that begins more passes than this in one buffer counts as tiny


class PassStarts:
    def __init__(self, origins: Origins) -> None:
        origins = origins.firsts()
        self.sources = origins.source  # of each row
        self._rows = self._earlier = self._steps = _NONE
        if origins.pass_.any():
            by_source = sort_labels(self.sources, int(self.sources.max()) + 1)
            steps = np.diff(origins.pass_[by_source]) * (np.diff(self.sources[by_source]) == 0)
            changes = np.flatnonzero(steps)
            changes = changes[by_source[changes + 1].argsort()]
            # Each row of another pass than its source's row before, that earlier row, and the difference.
            self._rows, self._earlier, self._steps = by_source[changes + 1], by_source[changes], steps[changes]

    def within(self, start: int, stop: int) -> Ints:
        """The rows of a range that follow a row of an earlier pass in it.

        There are none if a pass ever follows a later one, since a shuffle buffer has then mixed them on purpose.
        """
        if not len(self._rows):
            return _NONE
        near = slice(*self._rows.searchsorted((start, stop)).tolist())
        inside = self._earlier[near] >= start
        return _NONE if (self._steps[near][inside] < 0).any() else self._rows[near][inside]

    def cuts(self, start: int, stop: int) -> Ints:
        """Where a buffer is cut, so that no row comes beside its own repeat.

        A tiny source in a mix would leave nothing to rearrange, so it cuts only if all the others are tiny too.
        """
        cuts = self.within(start, stop)
        sources = self.sources[cuts]
        often = np.bincount(sources)[sources] > _MOST_PASSES
        only_tiny = np.isin(self.sources[start:stop], sources[often]).all()
        return cuts if only_tiny else cuts[~often]
