"""Whole documents, fitted into rows a group at a time."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from plait.core import Context, GroupReader, Groups, Reader, StarvationGuard
from plait.ops.pack.concat import Lookahead
from plait.ops.pack.packer import Following, Packer
from plait.order.fitting import best_fit
from plait.order.grouping import offsets_of, ranges, sizes_of, sort_labels
from plait.order.hashing import Ints

# A group holds just under this many rows' worth of tokens, however short its documents are. So its last row
# comes out nearly full, and a row that spills over costs about 1%. This is part of the order.
_GROUP_ROWS = 96


class BestFitCursor(NamedTuple):
    group: int
    used: int
    dropped_documents: int
    dropped_tokens: int
    padded_tokens: int


class GrownCursor(NamedTuple):
    """The cursor once the length has changed within an epoch."""

    group: int
    used: int
    dropped_documents: int
    dropped_tokens: int
    padded_tokens: int
    fitted: int  # the length that the group in hand was fitted to; 0 for the epoch's first


class BestFit(GroupReader):
    """It leaves rows empty where it must keep a group's rows in their places. The caller then sifts those out."""

    def __init__(
        self,
        upstream: Reader,
        own: BestFitCursor | GrownCursor,
        packer: Packer,
        guard: StarvationGuard,
        context: Context,
    ) -> None:
        """`context.drop_after_grouping` has the rows to leave out."""
        super().__init__(upstream, own)
        self._packer, self._guard, self._context = packer, guard, context
        self._lookahead = Lookahead(upstream, packer, guard)

    def next_groups(self, first: int, wanted: int) -> Groups | None:
        length, lookahead = self._packer.length, self._lookahead
        if isinstance(self.own, GrownCursor):
            length = (self.own.fitted or self._context.lengths[0][1]) if self.own.used else length
            self.own = self.own._replace(fitted=length)
        if grown := length < self._packer.length:
            lookahead, wanted = Lookahead(self.upstream, replace(self._packer, length=length), self._guard), 1
        budget = _GROUP_ROWS * length - length // 2
        tokens = -(-wanted // _GROUP_ROWS) * budget + 1
        documents, offsets, dropped_documents, dropped_tokens = lookahead.peek(tokens)
        if not len(documents):
            return None
        inputs = _group_edges(offsets, budget, ended=offsets[-1] < tokens)[: 2 if grown else None]

        # A document longer than a row becomes whole rows and a rest.
        lengths = sizes_of(offsets[: inputs[-1] + 1])
        piece_counts = -(-lengths // length)
        which = np.arange(len(lengths)).repeat(piece_counts)
        starts = ranges(0 * lengths, piece_counts) * length
        sizes = np.minimum(lengths[which] - starts, length)
        edges = offsets_of(piece_counts)[inputs]
        rows = np.concatenate([a + best_fit(sizes[a:b], length) for a, b in pairwise(edges.tolist())])
        order, in_row = sort_labels(rows, len(rows)), np.bincount(rows)
        bounds = offsets_of(in_row[in_row > 0])
        row_counts = sizes_of(bounds.searchsorted(edges))
        if grown:
            bounds = _merged(bounds, self.own.used, self._packer.length // length)
        if self._context.drop_after_grouping:
            kept = ~self._context.among(self._context.drop_after_grouping, documents.origins)[which[order]]
            order, bounds = order[kept], offsets_of(kept.astype(np.int64))[bounds]

        # Only a piece that fills its row is followed by more of its document.
        filled = np.flatnonzero(sizes_of(bounds))
        last = order[bounds[filled + 1] - 1]
        goes_on = starts[last] + sizes[last] < lengths[which[last]]
        following = Following(filled[goes_on], which[last[goes_on]], starts[last[goes_on]] + length)
        packed = self._packer.rows(documents, which[order], starts[order], sizes[order], bounds, following)
        lost = {"dropped_documents": dropped_documents, "dropped_tokens": dropped_tokens}
        by_group = {name: sizes_of(offsets_of(counts)[inputs]) for name, counts in lost.items()}
        padding = -sizes_of(offsets_of(sizes[order])[bounds]) % self._packer.length
        return Groups(packed, row_counts, inputs, by_group, {"padded_tokens": padding})


def _merged(bounds: Ints, used: int, count: int) -> Ints:
    """After the `used` rows, the pieces of each run of `count` rows go into the run's last row."""
    rows = np.arange(len(bounds) - 1)
    return np.append(bounds[rows - (rows - used).clip(0) % count], bounds[-1])


def _group_edges(offsets: Ints, budget: int, ended: bool) -> Ints:
    """Each group is the most documents that fit the budget, and at least one.

    A group that later documents could still join is left out.
    """
    edges = [0]
    while edges[-1] < len(offsets) - 1 and (ended or offsets[edges[-1]] + budget < offsets[-1]):
        edges.append(max(edges[-1] + 1, int(offsets.searchsorted(offsets[edges[-1]] + budget, "right")) - 1))
    return np.array(edges)
