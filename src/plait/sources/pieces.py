"""The documents behind many rows, as arrays: what `trace` shows, and what a cache keeps for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from plait.order.grouping import inverse, offsets_of, sizes_of
from plait.order.hashing import Ints
from plait.rows.ragged import RaggedArray


class Pieces(NamedTuple):
    """A row is one whole document, or else pieces of documents and perhaps padding."""

    files: Sequence[str]
    # Each piece's file (an index into `files`), row, line (0 if it has none), the start and stop of its tokens
    # (both -1 for a whole document), and the padding before it in its row. Only packing padded rows again leaves any.
    rows: RaggedArray

    @staticmethod
    def whole(files: Sequence[str], file: Ints, row: Ints, line: Ints) -> Pieces:
        return Pieces(files, RaggedArray([file, row, line, *np.full((2, len(row)), -1), 0 * row]))

    @staticmethod
    def at(places: Sequence[tuple[str, int, int | None]]) -> Pieces:
        files: dict[str, int] = {}
        table = [(files.setdefault(file, len(files)), row, line or 0) for file, row, line in places]
        return Pieces.whole(list(files), *np.array(table, np.int64).T)

    @staticmethod
    def interleave(parts: Sequence[Pieces], places: Sequence[Ints]) -> Pieces:
        """Puts each part's rows at its places. Only the files in use are kept, and they are sorted."""
        used = [np.flatnonzero(np.bincount(part.rows.fields[0])).tolist() for part in parts]
        files = sorted({part.files[index] for part, indices in zip(parts, used, strict=True) for index in indices})
        numbers, renumbered = {name: number for number, name in enumerate(files)}, []
        for names, rows in parts:
            new = np.array([numbers.get(name, -1) for name in names], np.int64)
            renumbered.append(RaggedArray([new[rows.fields[0]], *rows.fields[1:]], rows.bounds))
        return Pieces(files, RaggedArray.concat(renumbered).take(inverse(np.concatenate(places))))

    def take(self, rows: Ints) -> Pieces:
        return Pieces(self.files, self.rows.take(rows))

    def cut(self, starts: Ints, stops: Ints) -> Pieces:
        """What lies between these tokens of each row. A row whose start is -1 is kept as it is.

        Tokens 3 to 8 of a row made of a[10:15] and b[0:9] are a[13:15] and b[0:3].
        """
        counts, (*where, start, stop, _) = self.rows.counts(), self.rows.fields
        low, high, at = starts.repeat(counts), stops.repeat(counts), self._offsets()
        first, last = (np.where(start < 0, edge, (start + edge - at).clip(start, stop)) for edge in (low, high))
        kept = (low < 0) | (first < last)
        fields = [*where, np.where(low < 0, start, first), np.where(low < 0, stop, last), (at - low.clip(0)).clip(0)]
        return self._placed([field[kept] for field in fields], offsets_of(kept.astype(np.int64))[offsets_of(counts)])

    def joined(self, counts: Ints, lengths: Ints) -> Pieces:
        """With each run of so many rows made one. `lengths` are the rows' tokens, padding included."""
        own = self.rows.counts()
        at = self._offsets() + _before(lengths, counts).repeat(own)
        return self._placed([*self.rows.fields[:-1], at], offsets_of(own)[offsets_of(counts)])

    def _offsets(self) -> Ints:
        """Where each piece starts in its row."""
        *_, start, stop, padding = self.rows.fields
        offsets: Ints = _before(stop - start, self.rows.counts()) + padding
        return offsets

    def _placed(self, fields: list[Ints], bounds: Ints) -> Pieces:
        """Takes fields whose last is not the padding, but where each piece starts in its row."""
        *where, start, stop, at = fields
        padding = at - _before(stop - start, sizes_of(bounds))
        return Pieces(self.files, RaggedArray([*where, start, stop, padding], bounds))


def _before(sizes: Ints, counts: Ints) -> Ints:
    """For each size, the sum of those before it in its run. The runs are `counts` long."""
    offsets = offsets_of(sizes)
    return offsets[:-1] - offsets[offsets_of(counts)[:-1]].repeat(counts)
