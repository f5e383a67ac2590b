"""Whole documents, fitted into rows a group at a time."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from plait.core import GroupReader, Groups, Reader, StarvationGuard
from plait.order.fitting import best_fit
from plait.order.grouping import offsets_of, ranges, sizes_of, sort_labels
from plait.order.hashing import Ints
from plait.steps.pack.concat import Lookahead
from plait.steps.pack.packer import Following, Packer

# A group holds just under this many rows' worth of tokens, however short its documents are. So its last row
# comes out nearly full, and a row that spills over costs about 1%. This is part of the order.
_GROUP_ROWS = 96


class BestFitCursor(NamedTuple):
    group: int
    used: int
    dropped_documents: int
    dropped_tokens: int
    padded_tokens: int


class BestFit(GroupReader):
    def __init__(self, upstream: Reader, own: BestFitCursor, packer: Packer, guard: StarvationGuard) -> None:
        super().__init__(upstream, own)
        self._packer = packer
        self._lookahead = Lookahead(upstream, packer, guard)

    def next_groups(self, first: int, wanted: int) -> Groups | None:
        length = self._packer.length
        budget = _GROUP_ROWS * length - length // 2
        tokens = -(-wanted // _GROUP_ROWS) * budget + 1
        documents, offsets, dropped_documents, dropped_tokens = self._lookahead.peek(tokens)
        if not len(documents):
            return None
        inputs = _group_edges(offsets, budget, ended=offsets[-1] < tokens)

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

        # Only a piece that fills its row is followed by more of its document.
        last = order[bounds[1:] - 1]
        full = np.flatnonzero(starts[last] + sizes[last] < lengths[which[last]])
        following = Following(full, which[last[full]], starts[last[full]] + length)
        packed = self._packer.rows(documents, which[order], starts[order], sizes[order], bounds, following)
        lost = {"dropped_documents": dropped_documents, "dropped_tokens": dropped_tokens}
        by_group = {name: sizes_of(offsets_of(counts)[inputs]) for name, counts in lost.items()}
        padding = length - sizes_of(offsets_of(sizes[order])[bounds])
        return Groups(packed, sizes_of(bounds.searchsorted(edges)), inputs, by_group, {"padded_tokens": padding})


def _group_edges(offsets: Ints, budget: int, ended: bool) -> Ints:
    """Each group is the most documents that fit the budget, and at least one.

    A group that later documents could still join is left out.
    """
    edges = [0]
    while edges[-1] < len(offsets) - 1 and (ended or offsets[edges[-1]] + budget < offsets[-1]):
        edges.append(max(edges[-1] + 1, int(offsets.searchsorted(offsets[edges[-1]] + budget, "right")) - 1))
    return np.array(edges)
