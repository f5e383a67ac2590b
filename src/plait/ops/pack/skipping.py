"""An indexed pack, once documents have been excluded within an epoch.

Each lane goes on through the tokens that it was dealt, and passes over the excluded ones. How many it has passed over
depends on the data, so that is a cursor.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from plait.core import Context, Cursors, Field, Marks, Reader, Streaming, marks_of
from plait.core.protocols import STARVED_PASSES, all_excluded
from plait.ops.pack.indexed import IndexedPacking, Located, Requests
from plait.order.grouping import offsets_of
from plait.order.hashing import Ints
from plait.rows import Rows

_MOST_EXCLUDED = 2**24  # tokens passed over in one go


class _Cursor(NamedTuple):
    offset: Any
    skipped: Any  # tokens


def skipping(packing: IndexedPacking, context: Context) -> Streaming:
    fields = (
        Field(context.path, "offset", context.share, packing.progress),
        Field(context.path, "skipped", progress=lambda tokens: {context.path: tokens / packing.totals.tokens}),
    )
    return Streaming(fields, lambda *where: _Skipping(packing, context, *where), late=packing.late)


class _Skipping(Reader):
    def __init__(self, packing: IndexedPacking, context: Context, lane: int, pass_: int, cursor: Cursors) -> None:
        super().__init__(cursor)
        self._packing, self._context, self._lane, self._pass = packing, context, lane, pass_
        self._own = _Cursor._make(cursor.tolist())

    def more(self, wanted: int) -> tuple[Rows, Marks]:
        packing, own = self._packing, self._own
        edges = packing.packer.length * np.arange(wanted + 1)  # of the rows, among the kept tokens
        first = int(packing.starts(np.array([self._lane]), np.array([own.offset]))[0])
        starts, offsets, held = self._kept(first + own.skipped, int(edges[-1]) + 1)

        def in_lane(kept: Ints) -> Ints:
            run = offsets.searchsorted(kept, "right") - 1
            places: Ints = starts[run] + kept - offsets[run]
            return places

        cuts = np.union1d(edges, offsets[offsets < edges[-1]])
        requests = Requests(np.full(len(cuts) - 1, self._lane), in_lane(cuts[:-1]), in_lane(cuts[1:] - 1) + 1)
        rows = packing.rows(self._pass, requests, cuts.searchsorted(edges), in_lane(edges[1:]))
        del held
        after = _Cursor(own.offset + 1 + np.arange(wanted), in_lane(edges[1:] - 1) + 1 - first - edges[1:])
        self._own = _Cursor(int(after.offset[-1]), int(after.skipped[-1]))
        return rows, marks_of(np.column_stack(after))

    def at_end(self) -> Cursors:
        return np.array(self._own)

    def _kept(self, start: int, tokens: int) -> tuple[Ints, Ints, list[Located]]:
        """Runs of so many kept tokens or more: where each starts in the lane, and where among the kept tokens."""
        packing, edges, held, wasted = self._packing, [], [], 0
        while tokens > 0:
            stop = start + max(tokens, min(wasted, _MOST_EXCLUDED))
            found = packing.located(self._pass, Requests(*np.array([[self._lane], [start], [stop]])))
            kept = ~packing.skipped.holds(found.documents.rows[found.which])
            edges.append((start + offsets_of(found.sizes))[np.diff(kept, prepend=False, append=False)])
            held += [found] if kept.any() else []
            tokens, wasted = tokens - int(found.sizes[kept].sum()), 0 if kept.any() else wasted + stop - start
            start = stop
            if wasted > STARVED_PASSES * packing.totals.tokens:
                raise all_excluded(self._context, self._lane)
        # Runs that touch are joined, or a document would be cut in two wherever a request happened to end.
        points, times = np.unique(np.concatenate(edges), return_counts=True)
        starts, stops = points[times == 1].reshape(-1, 2).T
        return starts, offsets_of(stops - starts), held
