"""What an op gives when it is bound to a context: rows by position, or a reader for each lane.

An indexed op computes any rows asked of it, for all lanes in one call, and needs no cursor. A streaming op reads each
lane in order and marks every row with the cursor that follows it. Either way, the rows do not depend on how the calls
are sized, so the loader is free to read many steps at once.

Row-wise changes are not applied at once. They gather in `late`, until an op needs values or the loader has taken its
rank's slice. Where the rows are references, the first of them fetches the data.

Lanes run side by side on threads. A reader belongs to one lane, so it needs no lock. `Indexed.fetch` and the changes
are shared, so whatever they remember between calls must be safe to share.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from plait.core.changes import Change, Late
from plait.core.context import Context, Share, SourcePath, name_of
from plait.core.reader import Changed, Cursors, Marks, Reader, marks_of
from plait.errors import DataError
from plait.order.hashing import Ints
from plait.order.mixer import NEVER
from plait.order.shuffle import lane_size
from plait.rows import Rows
from plait.rows.table import NO_ROWS

C = TypeVar("C", bound=NamedTuple)

# A lane that is dealt its rows at random misses a given one in this many passes' worth with a chance of 1e-14.
STARVED_PASSES = 32
MOST_POSITIONS = 2**60  # rows or tokens in an epoch, so that sums of a few such numbers fit in 64 bits
_MOST_EXCLUDED = 65_536  # passed over in one go

Progress = Callable[[float], dict[SourcePath, float]]  # rows given over all lanes -> passes made over each source
LaneSize = Callable[[int, int], int]  # (pass, lane) -> its rows


class Slots(NamedTuple):
    """Rows asked of an indexed op."""

    passes: Ints
    positions: Ints  # in the pass; offset * lanes + lane


class Field(NamedTuple):
    """One value of a cursor. Each starts an epoch at 0."""

    path: SourcePath
    name: str
    share: Share | None = None  # for an offset: how it follows from the offset of the mix above
    progress: Progress | None = None  # takes the sum of this field over all lanes


# Fields that only count, for `stats()`. They carry on from one pass to the next.
COUNTERS = ("filtered_rows", "dropped_documents", "dropped_tokens", "padded_tokens", "last_batch_rows")


def losses_between(fields: Sequence[Field], before: Cursors, after: Cursors) -> Counter[Any]:
    """What the counters gained between two cursors, summed over lanes. Both are [lanes, fields]."""
    counters: Counter[Any] = Counter()
    indices = [index for index, field in enumerate(fields) if field.name in COUNTERS]
    for index, change in zip(indices, (after[:, indices] - before[:, indices]).sum(axis=0).tolist(), strict=True):
        counters[fields[index].name] += change
    return counters


@dataclass(frozen=True)
class Streaming:
    fields: tuple[Field, ...]
    open: Callable[[int, int, Cursors], Reader]  # (lane, pass, cursor)
    size: int | None = None  # where it is known
    late: Late = field(default_factory=Late)

    def then(self, change: Change) -> Streaming:
        """With `change` applied to all rows, late. It must give one row for each."""
        return replace(self, late=self.late.then(change))

    def changed_now(self, change: Change) -> Streaming:
        """With `change` applied as the lanes are read, before the late ones."""
        return replace(self, open=lambda *where: Changed(self.open(*where), change))

    def fetched(self) -> Streaming:
        """With nothing left to do late, so that the rows have their values."""
        return replace(self.changed_now(self.late), late=Late()) if self.late.changes else self

    def stream(self, context: Context) -> Streaming:
        """The rows for a streaming op to read: references if its context asks for them, and else values."""
        return self if context.references else self.fetched()

    def start(self) -> Cursors:
        return np.zeros(len(self.fields), np.int64)

    def behind(self, context: Context, cursor: type[C], reader: Callable[[Reader, C, int, int], Reader]) -> Streaming:
        """Makes the streaming op that follows this one, with the fields of `cursor` in front of this one's.

        `reader` opens one of its lanes, given this op's reader, its own cursor, the lane and the pass.
        """
        count = len(cursor._fields)

        def open_lane(lane: int, pass_: int, values: Cursors) -> Reader:
            return reader(self.open(lane, pass_, values[count:]), cursor._make(values[:count].tolist()), lane, pass_)

        fields = (*(Field(context.path, name) for name in cursor._fields), *self.fields)
        return Streaming(fields, open_lane, late=self.late)


class Gaps(NamedTuple):
    """The positions of an indexed op whose rows are excluded. They keep their numbers, and are never fetched."""

    since: Callable[[Slots], Ints]  # the step from which each slot's row is excluded, or NEVER
    steps: list[int]  # all that it can give but NEVER, in order
    period: int  # the positions after which every row has come by


@dataclass(frozen=True)
class Indexed:
    size: int | None  # positions in a pass; None if endless
    fetch: Callable[[Slots], Rows]
    progress: Progress
    # Only for a mix by batch, which can have short batches anywhere:
    filled: Callable[[Ints], Ints] | None = None  # positions at which batches start -> the real rows in each
    short_rows: int = 0  # the rows of all its short batches together
    gaps: Gaps | None = None
    late: Late = field(default_factory=Late)

    def then(self, change: Change) -> Indexed:
        return replace(self, late=self.late.then(change))

    def fetched(self) -> Indexed:
        return replace(self, fetch=lambda slots: self.late(self.fetch(slots)), late=Late())

    def in_order(self, context: Context, lane_sizes: LaneSize | None = None) -> Streaming:
        """The same rows, lane by lane. Without `lane_sizes`, the lanes have equally many."""

        def open_lane(lane: int, pass_: int, cursor: Cursors) -> Reader:
            even = NEVER if self.size is None else lane_size(self.size, lane, context.lanes)
            return _InOrder(self, context, lane, pass_, cursor, lane_sizes(pass_, lane) if lane_sizes else even)

        offset = Field(context.path, "offset", context.share, self.progress)
        return Streaming((offset,), open_lane, None if self.gaps or lane_sizes else self.size, self.late)

    def stream(self, context: Context) -> Streaming:
        return self.in_order(context).stream(context)


Bound = Indexed | Streaming


class _InOrder(Reader):
    def __init__(self, indexed: Indexed, context: Context, lane: int, pass_: int, cursor: Cursors, size: int) -> None:
        super().__init__(cursor)
        self._context, self._lane, self._pass, self._size = context, lane, pass_, size
        self._indexed, self._offset = indexed, int(cursor[0])
        self._excluded = 0  # rows in a run

    def more(self, wanted: int) -> tuple[Rows, Marks] | None:
        start = self._offset
        wanted = min(max(wanted, min(self._excluded, _MOST_EXCLUDED)), self._size - start)
        if wanted <= 0:
            return None
        self._offset += wanted
        offsets = np.arange(start, self._offset)
        slots = Slots(np.full(wanted, self._pass), offsets * self._context.lanes + self._lane)
        if gaps := self._indexed.gaps:
            kept = gaps.since(slots) == NEVER
            offsets, slots = offsets[kept], Slots(slots.passes[kept], slots.positions[kept])
            self._excluded = 0 if len(offsets) else self._excluded + wanted
            if self._size == NEVER and self._excluded > STARVED_PASSES * gaps.period + _MOST_EXCLUDED:
                raise all_excluded(self._context, self._lane)
        return self._indexed.fetch(slots) if len(offsets) else NO_ROWS, marks_of(offsets[:, None] + 1)

    def at_end(self) -> Cursors:
        return np.array([self._offset])


def all_excluded(context: Context, lane: int) -> DataError:
    return DataError(
        f"Every row that lane {lane} of {name_of(context.path)!r} is dealt is excluded. Give the source a weight of 0 "
        "or, in a new run, shuffle it."
    )
