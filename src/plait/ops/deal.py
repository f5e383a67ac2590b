"""Dealing the documents of one stream to lanes that spend equal tokens.

Lanes that each mixed their own documents would go through each source at their own pace. Here the mix has one lane,
which every rank plans, and each document goes to the lane that has had the fewest tokens. So no lane is ever more
than a document ahead, and a long document still stays with one rank.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from plait.core import (
    Context,
    Cursors,
    Field,
    GroupCursor,
    GroupReader,
    Groups,
    Marks,
    Op,
    Reader,
    Streaming,
    Traits,
    Transform,
    in_groups,
    sifted,
)
from plait.core.references import values_of, without_measure
from plait.ops.overflow import Overflow
from plait.order.hashing import Ints
from plait.rows import Rows
from plait.rows.column import NumpyColumn
from plait.runtime.weak import WeakValues

_LANE = "\0lane"
_ROUND = 256  # documents for each lane. The lanes' tokens are counted from 0 in each round, so a cursor needs no count.


@dataclass(frozen=True, eq=False)
class Deal(Transform):
    """A plan puts it before a pack, whose `measure` it shares."""

    measure: str
    counting: Overflow

    @property
    def planned(self) -> bool:
        return True

    def derive(self) -> Traits:
        return replace(self.upstream.traits, indexed=False)

    def describe(self) -> str:
        return "deal"

    def project(self, names: Set[str]) -> Op:
        return replace(self, upstream=self.upstream.project(names))

    def bind(self, context: Context) -> Streaming:
        inner, size = replace(context, lanes=1, drop_after_grouping={}), _ROUND * context.lanes
        stream = self.upstream.bind(inner).stream(inner)

        rounds = WeakValues[tuple[int, ...], _Round]()

        def round_at(pass_: int, cursor: Cursors) -> _Round:
            if (found := rounds.get(key := (pass_, *cursor.tolist()))) is None:
                rows, marks = (reader := stream.open(0, pass_, cursor)).read(size)
                if len(rows):
                    lanes = _to_the_emptiest(
                        self.counting.kept(values_of(rows, self.measure).astype(np.int64)), context.lanes
                    )
                    rows = rows.with_columns({_LANE: NumpyColumn(lanes)})
                found = rounds[key] = _Round(rows, marks, reader.cursor)
            return found

        def open_lane(reader: Reader, own: GroupCursor, lane: int, _: int) -> GroupReader:
            return _Dealt(reader, own, size, lane)

        fields = tuple(_for_all_lanes(field, context.lanes) for field in stream.fields)
        shared = Streaming(fields, lambda _, pass_, cursor: _Rounds(partial(round_at, pass_), cursor), late=stream.late)
        dealt, dropped = in_groups(shared, context, GroupCursor, open_lane), inner.drop_after_grouping
        return sifted(dealt, lambda rows: ~context.among(dropped, rows.origins), self, context) if dropped else dealt


def _to_the_emptiest(lengths: Ints, lanes: int) -> Ints:
    loads, chosen = list(range(lanes)), []  # tokens * lanes + lane
    for added in (lengths * lanes).tolist():
        chosen.append(heapq.heapreplace(loads, loads[0] + added))
    return np.array(chosen, np.int64) % lanes


def _for_all_lanes(field: Field, lanes: int) -> Field:
    """Every lane has the one stream's cursor."""
    share, progress = field.share, field.progress
    return field._replace(
        share=share and (lambda _, offset: share(0, offset)),
        progress=progress and (lambda total: progress(total / lanes)),
    )


@dataclass
class _Round:
    rows: Rows
    marks: Marks
    end: Cursors
    next: _Round | None = None  # so it lives for as long as a lane has yet to come to it, and is planned once


class _Rounds(Reader):
    """The one stream, a round at a time."""

    def __init__(self, round_at: Callable[[Cursors], _Round], cursor: Cursors) -> None:
        super().__init__(cursor)
        self._round_at, self._end = round_at, cursor
        self._latest: _Round | None = None

    def more(self, wanted: int) -> tuple[Rows, Marks] | None:
        found = self._round_at(self._end)
        if self._latest is not None and self._latest is not found:
            self._latest.next = found
        self._latest, self._end = found, found.end
        return (found.rows, found.marks) if len(found.rows) else None

    def at_end(self) -> Cursors:
        return self._end


class _Dealt(GroupReader):
    def __init__(self, rounds: Reader, own: GroupCursor, size: int, lane: int) -> None:
        super().__init__(rounds, own)
        self._size, self._lane = size, lane

    def next_groups(self, first: int, wanted: int) -> Groups | None:
        if not len(rows := self.upstream.peek(self._size)):
            return None
        ours = without_measure(_LANE, rows).take(np.flatnonzero(values_of(rows, _LANE) == self._lane))
        return Groups(ours, np.array([len(ours)]), np.array([0, len(rows)]))
