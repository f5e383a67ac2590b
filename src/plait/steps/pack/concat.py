"""Documents end to end, cut into rows. The cursor is the document in hand and how much of it is used."""

from __future__ import annotations

import numpy as np

from plait.core.protocols import Cursors, Marks, Reader, marks_of
from plait.core.step import StarvationGuard
from plait.order.grouping import offsets_of, sizes_of
from plait.order.hashing import Ints
from plait.rows.table import Rows
from plait.steps.pack.packer import Packer


class Lookahead:
    """Peeks at enough documents to hold some number of tokens, and at few more."""

    def __init__(self, upstream: Reader, packer: Packer, guard: StarvationGuard) -> None:
        self._upstream, self._packer, self._guard = upstream, packer, guard
        self._mean = 0.0

    def peek(self, tokens: int) -> tuple[Rows, Ints, Ints]:
        """The documents, their offsets in tokens, and their losses. Fewer tokens only at the end."""
        count = int(1.05 * tokens / self._mean) + 2 if self._mean else 1
        while True:
            documents = self._upstream.peek(count)
            lengths, losses = self._packer.lengths(documents)
            offsets = offsets_of(lengths)
            total = int(offsets[-1])
            self._mean = total / max(1, len(documents))
            if total >= tokens or len(documents) < count:
                return documents, offsets, losses
            self._guard.check(count - int(offsets.searchsorted(total)), documents)
            # A few short documents say little about the rest, so the guess is trusted only so far.
            count += min(4 * count, int(1.2 * (tokens - total) * count / max(1, total)) + 1)


class Concat(Reader):
    def __init__(self, upstream: Reader, own: Ints, packer: Packer, guard: StarvationGuard) -> None:
        super().__init__(np.concatenate([own, upstream.cursor]))
        self._upstream, self._packer = upstream, packer
        self._lookahead = Lookahead(upstream, packer, guard)
        self._taken, self._losses = int(own[0]), own[1:]

    def more(self, wanted: int) -> tuple[Rows, Marks] | None:
        length = self._packer.length
        documents, offsets, losses = self._lookahead.peek(self._taken + wanted * length)
        tokens = int(offsets[-1]) - self._taken
        if tokens < length:
            return self._last_row(documents, offsets, losses)
        edges = self._taken + length * np.arange(min(wanted, tokens // length) + 1)
        rows = self._cut(documents, offsets, edges)

        last = offsets.searchsorted(edges[1:]) - 1  # the document of each row's last token
        done = last + (offsets[last + 1] == edges[1:])
        taken = edges[1:] - offsets[done]
        losses = np.cumsum(np.concatenate([[self._losses], losses[: done[-1]]]), axis=0)[done]
        _, marks = self._upstream.read_from(int(done[-1]))
        self._taken, self._losses = int(taken[-1]), losses[-1]
        return rows, marks_of(np.column_stack([taken, losses, marks(done)]))

    def at_end(self) -> Cursors:
        return np.concatenate([[0], self._losses, self._upstream.cursor])

    def _last_row(self, documents: Rows, offsets: Ints, losses: Ints) -> tuple[Rows, Marks] | None:
        edges = np.array([self._taken, offsets[-1]])
        tokens = int(edges[1] - edges[0])
        padded = tokens > 0 and self._packer.pad_id is not None
        tail = [0, 0, self._packer.length - tokens] if padded else [0, tokens, 0]
        self._taken, self._losses = 0, self._losses + losses.sum(axis=0) + tail
        self._upstream.read(len(documents) + 1)
        return (self._cut(documents, offsets, edges), marks_of(self.at_end()[None])) if padded else None

    def _cut(self, documents: Rows, offsets: Ints, edges: Ints) -> Rows:
        inner = offsets[offsets.searchsorted(edges[0]) : offsets.searchsorted(edges[-1])]
        cuts = np.sort(np.concatenate([inner, edges]))
        cuts = cuts[np.concatenate([[True], cuts[1:] != cuts[:-1]])]
        which = offsets.searchsorted(cuts[:-1], "right") - 1
        starts = cuts[:-1] - offsets[which]
        return self._packer.rows(documents, which, starts, sizes_of(cuts), cuts.searchsorted(edges))
