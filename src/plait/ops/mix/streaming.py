"""A mix whose sources are read in order, one lane at a time.

Its cursor is its `offset`, and then for each source a `note` followed by that source's own cursor. In a mix by rows,
the note is 1 once the source has run out. In a mix by tokens, it counts the source's tokens. New weights reset it.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from plait.core import Cursors, Field, Marks, Reader, Streaming
from plait.errors import RowError
from plait.ops.mix.mixing import Mixing
from plait.order.draws import Weights
from plait.order.grouping import groups, offsets_of
from plait.order.hashing import Ints
from plait.rows import Rows

NOTE = "note"


def streaming_mix(mixing: Mixing, sources: Sequence[Streaming]) -> Streaming:
    context = mixing.context
    fields = [Field(context.path, "offset", context.share)]
    for name, source in zip(mixing.names, sources, strict=True):
        fields += [Field((*context.path, name), NOTE), *source.fields]
    reader = _ByTokens if mixing.options.by == "tokens" else _ByBatch if mixing.by_batch else _ByRows
    return Streaming(tuple(fields), lambda *where: reader(mixing, sources, *where))


class _ByRows(Reader):
    def __init__(self, mixing: Mixing, sources: Sequence[Streaming], lane: int, pass_: int, cursor: Cursors) -> None:
        self.mixing, self.lane, self.pass_ = mixing, lane, pass_
        edges = 1 + offsets_of(np.array([1 + len(source.fields) for source in sources]))
        self.offset, self.notes = int(cursor[0]), cursor[edges[:-1]].astype(np.int64)
        self.readers = [
            source.open((lane - rotation) % mixing.context.lanes, pass_, cursor[start + 1 : stop])
            for source, rotation, (start, stop) in zip(sources, mixing.rotations, pairwise(edges.tolist()), strict=True)
        ]
        self._phases = mixing.phases(lane)
        super().__init__(self.at_end())

    def choose(self, weights: Weights, count: int) -> tuple[Ints, Ints | None]:
        """The sources of up to `count` rows, none at the end, and what each row adds to its source's note."""
        while any(live := tuple(0.0 if left else each for each, left in zip(weights, self.notes, strict=True))):
            which = self.mixing.draws(self.lane, self.pass_, live).sources(self.offset, self.offset + count)
            filled = count
            for source, places in groups(which):
                ready = len(self.readers[source].peek(len(places)))
                filled = min(filled, int(places[ready])) if ready < len(places) else filled
            if filled:
                return which[:filled], None
            self.readers[which[0]].read(1)  # counts what it dropped at its end
            if self.mixing.options.until == "first":
                break
            self.notes[which[0]] = 1
        return np.empty(0, np.int64), None

    def more(self, wanted: int) -> tuple[Rows, Marks] | None:
        phase = bisect_right(self._phases, self.offset, key=lambda phase: phase.start) - 1
        if self.offset == self._phases[phase].start:
            self.notes[:] = 0
        if phase + 1 < len(self._phases):
            wanted = min(wanted, self._phases[phase + 1].start - self.offset)
        which, gains = self.choose(self._phases[phase].weights, wanted)
        if not len(which):
            return None

        before = self.at_end()
        asked = groups(which)
        reads = [self.readers[source].read_from(len(places)) for source, places in asked]
        edges = 1 + offsets_of(np.array([1 + len(reader.cursor) for reader in self.readers]))
        parts = [(source, places, marks) for (source, places), (_, marks) in zip(asked, reads, strict=True)]
        self.offset += len(which)
        if gains is not None:
            np.add.at(self.notes, which, gains)
        dtype = np.result_type(before, self.at_end())

        # Made only for the rows asked about: with many sources, a cursor for every row would be most of the work.
        def marks(rows: Ints) -> Cursors:
            cursors = np.tile(before.astype(dtype), (len(rows), 1))
            cursors[:, 0] += rows + 1
            for source, places, source_marks in parts:
                given = places.searchsorted(rows, "right")
                cursors[:, edges[source] + 1 : edges[source + 1]] = source_marks(given)
                if gains is not None:
                    cursors[:, edges[source]] += offsets_of(gains[places])[given]
            return cursors

        return Rows.interleave([rows for rows, _ in reads], [places for _, places in asked]), marks

    def at_end(self) -> Cursors:
        each = [part for i, reader in enumerate(self.readers) for part in (self.notes[i : i + 1], reader.cursor)]
        return np.concatenate([[self.offset], *each])


class _ByBatch(_ByRows):
    """Its sources are endless, so the draws never depend on the data."""

    def choose(self, weights: Weights, count: int) -> tuple[Ints, Ints | None]:
        context = self.mixing.context
        steps = (
            context.batches.locate(np.arange(self.offset, self.offset + count) * context.lanes)[0] - context.first_step
        )
        drawn = self.mixing.draws(0, self.pass_, weights).sources(int(steps[0]), int(steps[-1]) + 1)
        return drawn[steps - steps[0]], None


class _ByTokens(_ByRows):
    """Lays each source's documents along a line, each as long as its tokens over the source's weight, and takes
    them in the order of their midpoints. So no source is ever more than a document from its share."""

    _mean_lengths: dict[int, float] | None = None

    def choose(self, weights: Weights, count: int) -> tuple[Ints, Ints | None]:
        means = self._mean_lengths = self._mean_lengths or {}
        rates = {source: weight / means.get(source, 1.0) for source, weight in enumerate(weights) if weight}
        scale = 1.1 * count / (sum(rates.values()) or 1)
        points, sources, gains = [], [], []
        for source, rate in rates.items():
            asked = int(rate * scale) + 2 if source in means else 2
            lengths = self._lengths(self.readers[source].peek(asked))
            means[source] = float(lengths.mean()) if len(lengths) else np.inf
            ends = self.notes[source] + offsets_of(lengths)
            # An unseen document of this source could come before any point past the last one seen. A stand-in with
            # a gain of 0 marks that point, and only the documents before the first stand-in are taken.
            unseen = int(len(lengths) == asked or self.mixing.options.until == "first")
            points.append(np.append((ends[:-1] + ends[1:]) / 2, ends[-1:][:unseen]) / weights[source])
            gains.append(np.append(lengths, np.zeros(unseen, np.int64)))
            sources.append(np.full(len(gains[-1]), source))
        order = np.argsort(np.concatenate(points), kind="stable")
        gained = np.concatenate(gains)[order]
        sure = min(count, int(np.append(gained, 0).argmin()))
        if not sure:
            for source in rates:
                if not len(self.readers[source].peek(1)):
                    self.readers[source].read(1)  # counts what it dropped at its end
        return np.concatenate(sources)[order[:sure]], gained[:sure]

    def _lengths(self, rows: Rows) -> Ints:
        if not len(rows):
            return np.empty(0, np.int64)
        column = rows.columns.get(self.mixing.measure or "input_ids")
        lengths = np.full(1, -1) if column is None else column.lengths()
        if lengths.min() < 0:
            with self.mixing.context.locate_errors(rows):
                raise RowError(int(lengths.argmin()), 'mix(by="tokens") needs a list in input_ids.')
        # An empty document counts as one token, or a source of them would never yield its turn.
        return np.maximum(lengths, 1)
