"""Whole documents, fitted into rows a group at a time."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from plait.core import Context, GroupReader, Groups, Reader, StarvationGuard
from plait.core.passes import PassStarts
from plait.ops.pack.concat import Lookahead, Make
from plait.ops.pack.layout import Following, Layout
from plait.ops.pack.packer import Packer
from plait.order.fitting import best_fit
from plait.order.grouping import offsets_of, ranges, sizes_of, sort_labels
from plait.order.hashing import Ints, key_of, permutation
from plait.rows import Origins

# A group holds just under this many rows' worth of tokens, however short its documents are. So its last row
# comes out nearly full, and a row that spills over costs about 1%. This is part of the order.
GROUP_ROWS = 96
# On one lane, the pieces of a long document would go to many ranks, and each would tokenize all of it. So this many
# groups are served side by side, each in a few neighbouring slots of the batches. This is part of the order.
SIDE_BY_SIDE = 32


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
        make: Make,
        guard: StarvationGuard,
        context: Context,
        key: int | None,
        slots: int,
    ) -> None:
        """With a `key`, each group's rows are shuffled. With several `slots`, groups are served side by side in those.

        `context.drop_after_grouping` has the rows to leave out.
        """
        super().__init__(upstream, own)
        self._packer, self._make, self._guard, self._context, self._key = packer, make, guard, context, key
        self._lookahead, self._slots = Lookahead(upstream, packer, guard), slots

    def next_groups(self, first: int, wanted: int) -> Groups | None:
        length, lookahead = self._packer.length, self._lookahead
        if isinstance(self.own, GrownCursor):
            length = (self.own.fitted or self._context.lengths[0][1]) if self.own.used else length
            self.own = self.own._replace(fitted=length)
        if grown := length < self._packer.length:
            lookahead, wanted = Lookahead(self.upstream, replace(self._packer, length=length), self._guard), 1
        rows_at_once = GROUP_ROWS * (SIDE_BY_SIDE if self._slots > 1 else 1)
        tokens = (-(-wanted // rows_at_once) * rows_at_once + 1) * length + 1
        documents, offsets, dropped_documents, dropped_tokens = lookahead.peek(tokens)
        if not len(documents):
            return None
        fitting = _Fitting(offsets, documents.origins, length, self._slots, keeps_passes_apart=self._context.order > 1)
        stops, labels, given = [0], list[Ints](), 0
        while given < wanted and fitting.has_group_at(stops[-1], ended=offsets[-1] < tokens):
            key = None if self._key is None else key_of(self._key, first + len(labels))
            stop, rows = fitting.side_by_side(stops[-1], key)
            labels.append(rows + fitting.first_piece[stops[-1]])
            given += -(-int(offsets[stop] - offsets[stops[-1]]) // length)
            stops.append(stop)
            if grown:
                break
        inputs, rows = np.array(stops), np.concatenate(labels)
        lengths, which, starts, sizes = fitting.lengths, fitting.which, fitting.starts, fitting.sizes
        edges = fitting.first_piece[inputs]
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
        packed = self._make(Layout(documents, which[order], starts[order], sizes[order], bounds, following))
        lost = {"dropped_documents": dropped_documents, "dropped_tokens": dropped_tokens}
        by_group = {name: sizes_of(offsets_of(counts)[inputs]) for name, counts in lost.items()}
        padding = -sizes_of(offsets_of(sizes[order])[bounds]) % self._packer.length
        return Groups(packed, row_counts, inputs, by_group, {"padded_tokens": padding})


def _merged(bounds: Ints, used: int, count: int) -> Ints:
    """After the `used` rows, the pieces of each run of `count` rows go into the run's last row."""
    rows = np.arange(len(bounds) - 1)
    return np.append(bounds[rows - (rows - used).clip(0) % count], bounds[-1])


class _Fitting:
    """Some documents as pieces, and the rows that each group of them is fitted into."""

    def __init__(self, offsets: Ints, origins: Origins, length: int, slots: int, keeps_passes_apart: bool) -> None:
        self._offsets, self._origins, self._length = offsets, origins, length
        self._budget, self._slots = GROUP_ROWS * length - length // 2, slots
        self._beside = (SIDE_BY_SIDE - 1) * self._budget if slots > 1 else 0  # within which further groups may begin
        self._passes = PassStarts(origins) if keeps_passes_apart else None
        # A document longer than a row becomes whole rows and a rest.
        self.lengths = sizes_of(offsets)
        counts = -(-self.lengths // length)
        self.first_piece, self.which = offsets_of(counts), np.arange(len(counts)).repeat(counts)
        self.starts = ranges(0 * counts, counts) * length
        self.sizes = np.minimum(self.lengths[self.which] - self.starts, length)

    def has_group_at(self, start: int, ended: bool) -> bool:
        """Not if documents that have not been seen could still join it."""
        reach = self._offsets[start] + self._beside + self._budget + self._length
        return start < len(self.lengths) and bool(ended or reach < self._offsets[-1])

    def side_by_side(self, start: int, key: int | None) -> tuple[int, Ints]:
        """Like `_group`, for the groups that are served together. A pass ends them, and its last row stays last."""
        stop, rows = self._group(start, key)
        if not self._beside or key is None or self._passes is None:
            return stop, rows
        parts, end = [rows], self._offsets.searchsorted(self._offsets[start] + self._beside)
        while stop < min(end, len(self.lengths)) and not len(self._passes.within(start, stop + 1)):
            first, (stop, rows) = self.first_piece[stop], self._group(stop, key_of(key, len(parts)))
            parts.append(rows + first - self.first_piece[start])
        labels, rows = np.unique(np.concatenate(parts), return_inverse=True)
        others = np.arange(len(labels) - 1)
        return stop, np.append(np.argsort(others % self._slots, kind="stable"), len(others))[rows]

    def _group(self, start: int, key: int | None) -> tuple[int, Ints]:
        """Where the group ends, and for each of its pieces a label, below their number, that sorts them into rows.

        A group is the most documents that fit the budget, and at least one. It ends early where a pass begins.
        """
        stop = max(start + 1, self._last_within(self._offsets[start] + self._budget))
        passes = [] if self._passes is None else self._passes.within(start, stop).tolist()
        stop = passes[0] if passes else stop
        pieces = slice(self.first_piece[start], self.first_piece[stop])
        rows = best_fit(self.sizes[pieces], self._length) if pieces.stop > pieces.start else self.sizes[:0]
        # Rows of many short documents tend to come first, so without this every group would show the same trend.
        rows = rows if key is None or not len(rows) else permutation(key, len(rows))[rows]
        return self._topped_up(pieces, stop, rows) if passes and len(rows) else (stop, rows)

    def _topped_up(self, pieces: slice, stop: int, rows: Ints) -> tuple[int, Ints]:
        """The emptiest row comes last, with the next documents in their order, so that a short group wastes little."""
        filled = np.bincount(rows, self.sizes[pieces])
        emptiest = int(np.where(filled, filled, np.inf).argmin())
        end = self._last_within(self._offsets[stop] + self._length - int(filled[emptiest]))
        in_row = self.which[pieces][rows == emptiest].tolist()
        seen = set(zip(self._origins.source[in_row].tolist(), self._origins.row[in_row].tolist(), strict=True))
        for following in range(stop, end):
            if (document := (int(self._origins.source[following]), int(self._origins.row[following]))) in seen:
                end = following
                break
            seen.add(document)
        added = int(self.first_piece[end] - self.first_piece[stop])
        if not added:
            return stop, rows
        last = len(rows) + added - 1
        return end, np.append(np.where(rows == emptiest, last, rows), np.full(added, last))

    def _last_within(self, tokens: int) -> int:
        return int(self._offsets.searchsorted(tokens, "right")) - 1
