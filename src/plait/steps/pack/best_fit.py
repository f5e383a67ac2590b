"""Whole documents, fitted into rows a group at a time."""

from __future__ import annotations

import numpy as np

from plait.order.fitting import best_fit
from plait.order.grouping import offsets_of, ranges, sort_labels
from plait.order.hashing import Ints
from plait.rows.table import NO_ROWS, Rows
from plait.steps.grouped import Grouped
from plait.steps.pack.concat import Lookahead
from plait.steps.pack.layout import Layout
from plait.steps.protocol import Reader
from plait.steps.step import Patience

# A group holds just under this many rows' worth of tokens, however short its documents are. So its last row
# comes out nearly full, and a row that spills over costs about 1%. This is part of the order.
_GROUP_ROWS = 96


class BestFit(Grouped):
    def __init__(self, upstream: Reader, own: Ints, layout: Layout, patience: Patience) -> None:
        super().__init__(upstream, own)
        self._layout = layout
        self._lookahead = Lookahead(upstream, layout, patience)

    def next_group(self, number: int) -> tuple[Rows, Ints] | None:
        length = self._layout.length
        budget = _GROUP_ROWS * length - length // 2
        documents, offsets, losses = self._lookahead.peek(budget + 1)
        count = max(1, int(offsets.searchsorted(budget, "right")) - 1)
        self.upstream.read(count)
        if not len(documents):
            return None
        lengths, lost = np.diff(offsets[: count + 1]), losses[:count].sum(axis=0, keepdims=True)
        if not lengths.any():
            return NO_ROWS, lost

        piece_counts = -(-lengths // length)
        which = np.repeat(np.arange(count), piece_counts)
        starts = ranges(0 * lengths, piece_counts) * length
        sizes = np.minimum(lengths[which] - starts, length)
        rows = best_fit(sizes, length)
        order, in_row = sort_labels(rows), np.bincount(rows)
        bounds = offsets_of(in_row[in_row > 0])

        padding = np.zeros((len(bounds) - 1, lost.shape[1]), np.int64)
        padding[:, -1] = length - np.diff(offsets_of(sizes[order])[bounds])
        packed = self._layout.rows(documents, which[order], starts[order], sizes[order], bounds)
        return packed, np.concatenate([lost, padding])
