"""Which pieces of which documents make up some packed rows. It is all that packing decides, and needs no token."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from plait.order.grouping import offsets_of, ranges, sizes_of
from plait.order.hashing import Ints
from plait.rows import Origins, Rows


class Following(NamedTuple):
    """The token that follows each of some rows: token starts[i] of document which[i] follows row rows[i]."""

    rows: Ints
    which: Ints
    starts: Ints


class Layout(NamedTuple):
    """Piece i is documents[which[i]][starts[i]:][:sizes[i]], and row r has the pieces bounds[r]:bounds[r + 1]."""

    documents: Rows
    which: Ints
    starts: Ints
    sizes: Ints
    bounds: Ints
    following: Following

    def origins(self) -> Origins:
        origins, is_first = Origins(self.documents.origins.take(self.which).fields, self.bounds), self.starts == 0
        origins.start[:], origins.stop[:] = self.starts, self.starts + self.sizes
        origins.cut[:] *= is_first  # a document's loss counts once, with its first piece
        origins.unlabeled[:] *= is_first
        origins.replaced[:] *= is_first
        return origins

    def take(self, rows: Ints) -> Layout:
        """It keeps all the documents."""
        counts = sizes_of(self.bounds)[rows]
        pieces, entry = ranges(self.bounds[rows], counts), np.full(len(self.bounds), -1)
        entry[self.following.rows] = np.arange(len(self.following.rows))
        followed = np.flatnonzero(entry[rows] >= 0)
        at = entry[rows[followed]]
        following = Following(followed, self.following.which[at], self.following.starts[at])
        which, starts, sizes = self.which[pieces], self.starts[pieces], self.sizes[pieces]
        return Layout(self.documents, which, starts, sizes, offsets_of(counts), following)

    def over(self, documents: Rows, places: Ints) -> Layout:
        """With document i found at documents[places[i]]."""
        following = self.following._replace(which=places[self.following.which])
        return self._replace(documents=documents, which=places[self.which], following=following)

    def without_unused(self, follows: bool) -> Layout:
        """With only the documents that it has pieces of and, if it `follows`, those of the following tokens."""
        layout = self if follows else self._replace(following=Following(*(each[:0] for each in self.following)))
        used = np.zeros(len(self.documents), bool)
        used[layout.which] = used[layout.following.which] = True
        return layout.over(self.documents.take(np.flatnonzero(used)), used.cumsum() - 1)

    @staticmethod
    def concat(parts: Sequence[Layout]) -> Layout:
        documents = offsets_of(np.array([len(part.documents) for part in parts]))
        rows = offsets_of(np.array([len(part.bounds) - 1 for part in parts]))
        fields = [
            (which + first, starts, sizes, sizes_of(bounds), after.rows + row, after.which + first, after.starts)
            for (_, which, starts, sizes, bounds, after), first, row in zip(parts, documents, rows, strict=False)
        ]
        which, starts, sizes, counts, *following = map(np.concatenate, zip(*fields, strict=True))
        joined = Rows.concat([part.documents for part in parts])
        return Layout(joined, which, starts, sizes, offsets_of(counts), Following(*following))
