"""Documents end to end, cut into rows. The cursor is the document in hand and how much of it is used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from plait.core import Context, Marks, OpReader, Reader, StarvationGuard, marks_of, marks_with
from plait.ops.pack.layout import Following, Layout
from plait.ops.pack.packer import Packer
from plait.order.grouping import offsets_of, sizes_of
from plait.order.hashing import Ints
from plait.rows import Rows

Make = Callable[[Layout], Rows]  # gives the packed rows, or references to them


class ConcatCursor(NamedTuple):
    used: Any  # tokens of the document in hand
    dropped_documents: Any
    dropped_tokens: Any
    padded_tokens: Any


class Documents(NamedTuple):
    rows: Rows
    offsets: Ints  # in tokens that are packed
    dropped_documents: Ints  # 1 for each that `overflow` drops whole
    dropped_tokens: Ints


class Lookahead:
    """Peeks at enough documents to hold some number of tokens, and at few more."""

    def __init__(self, upstream: Reader, packer: Packer, guard: StarvationGuard) -> None:
        self._upstream, self._packer, self._guard = upstream, packer, guard
        self._mean = 0.0

    def peek(self, tokens: int) -> Documents:
        """They have fewer tokens only at the end."""
        count = int(1.05 * tokens / self._mean) + 2 if self._mean else 1
        while True:
            documents = self._upstream.peek(count)
            lengths, lost = self._packer.lengths(documents)
            offsets = offsets_of(lengths)
            total = int(offsets[-1])
            self._mean = total / max(1, len(documents))
            if total >= tokens or len(documents) < count:
                return Documents(documents, offsets, (lengths == 0) & (lost > 0), lost)
            self._guard.check(count - int(offsets.searchsorted(total)), documents)
            # A few short documents say little about the rest, so the guess is trusted only so far.
            count += min(4 * count, int(1.2 * (tokens - total) * count / max(1, total)) + 1)


class Concat(OpReader):
    def __init__(
        self, upstream: Reader, own: ConcatCursor, packer: Packer, make: Make, guard: StarvationGuard, context: Context
    ) -> None:
        if (
            own.used
            and context.newly_excluded
            and context.among(context.newly_excluded, upstream.peek(1).origins).any()
        ):
            upstream.read(1)
            own = own._replace(used=0)
        super().__init__(upstream, own)
        self._packer, self._make, self._lookahead = packer, make, Lookahead(upstream, packer, guard)

    def more(self, wanted: int) -> tuple[Rows, Marks] | None:
        length, own = self._packer.length, self.own
        documents = self._lookahead.peek(own.used + wanted * length + self._packer.labels)
        offsets, tokens = documents.offsets, int(documents.offsets[-1]) - own.used
        if tokens < length:
            return self._last_row(documents, tokens)
        edges = own.used + length * np.arange(min(wanted, tokens // length) + 1)
        last = offsets.searchsorted(edges[1:]) - 1  # the document of each row's last token
        done = last + (offsets[last + 1] == edges[1:])  # the documents that are used up after each row
        after = ConcatCursor(
            edges[1:] - offsets[done],
            own.dropped_documents + offsets_of(documents.dropped_documents)[done],
            own.dropped_tokens + offsets_of(documents.dropped_tokens)[done],
            np.full(len(done), own.padded_tokens),
        )
        _, upstream = self.upstream.read_from(int(done[-1]))
        self.own = ConcatCursor._make(int(values[-1]) for values in after)
        return self._cut(documents.rows, offsets, edges), marks_with(after, upstream(done))

    def _last_row(self, documents: Documents, tokens: int) -> tuple[Rows, Marks] | None:
        """The tokens left at the end are padded to a row if there is a pad_id, and else dropped."""
        own, padded = self.own, tokens > 0 and self._packer.pad_id is not None
        self.own = ConcatCursor(
            0,
            own.dropped_documents + int(documents.dropped_documents.sum()),
            own.dropped_tokens + int(documents.dropped_tokens.sum()) + (0 if padded else tokens),
            own.padded_tokens + (self._packer.length - tokens if padded else 0),
        )
        self.upstream.read(len(documents.rows) + 1)
        if not padded:
            return None
        row = self._cut(documents.rows, documents.offsets, np.array([own.used, own.used + tokens]))
        return row, marks_of(self.at_end()[None])

    def _cut(self, documents: Rows, offsets: Ints, edges: Ints) -> Rows:
        """The rows between these offsets in tokens. A piece ends wherever a document or a row does."""
        inner = offsets[offsets.searchsorted(edges[0]) : offsets.searchsorted(edges[-1])]
        cuts = np.sort(np.concatenate([inner, edges]))
        cuts = cuts[np.concatenate([[True], cuts[1:] != cuts[:-1]])]
        which = offsets.searchsorted(cuts[:-1], "right") - 1
        starts = cuts[:-1] - offsets[which]
        followed = edges[1 : edges.searchsorted(offsets[-1])]
        after = offsets.searchsorted(followed, "right") - 1
        following = Following(np.arange(len(followed)), after, followed - offsets[after])
        return self._make(Layout(documents, which, starts, sizes_of(cuts), cuts.searchsorted(edges), following))
