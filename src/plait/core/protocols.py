"""What a step gives when it is bound to a context: rows by position, or a reader for each lane.

An indexed step computes any rows asked of it, for all lanes in one call, and needs no cursor. A streaming
step reads each lane in order and marks every row with the cursor that follows it. Either way, the rows do not
depend on how the calls are sized, so the loader is free to read many steps at once.

Lanes run side by side on threads. A reader belongs to one lane, so it needs no lock. `Indexed.fetch` is shared, so
whatever it remembers between calls must be kept for each lane.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

from plait.core.changes import Change, Changes
from plait.core.context import Context, Share, SourcePath, name_of
from plait.errors import DataError
from plait.io.cancel import check_cancelled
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

Cursors = npt.NDArray[Any]  # [..., fields]: integers, and a string where an iterable keeps its own state
Marks = Callable[[Ints], Cursors]  # indices of rows in a read -> the cursor after each; made only on demand
Progress = Callable[[float], dict[SourcePath, float]]  # rows given over all lanes -> passes made over each source


class Slots(NamedTuple):
    """Rows asked of an indexed step."""

    passes: Ints
    positions: Ints  # in the pass; offset * lanes + lane


class Field(NamedTuple):
    """One value of a cursor. Each starts an epoch at 0."""

    path: SourcePath
    name: str
    share: Share | None = None  # for an offset: how it follows from the offset of the mix above
    progress: Progress | None = None  # takes the sum of this field over all lanes


# Fields that only count, for `stats()`. They carry on from one pass to the next.
COUNTERS = ("filtered_rows", "dropped_documents", "dropped_tokens", "padded_tokens")


def losses_between(fields: Sequence[Field], before: Cursors, after: Cursors) -> Counter[Any]:
    """What the counters gained between two cursors, summed over lanes. Both are [lanes, fields]."""
    counters: Counter[Any] = Counter()
    indices = [index for index, field in enumerate(fields) if field.name in COUNTERS]
    for index, change in zip(indices, (after[:, indices] - before[:, indices]).sum(axis=0).tolist(), strict=True):
        counters[fields[index].name] += change
    return counters


class Reader(ABC):
    """One lane of a streaming step. A step implements `more` and `at_end`, and later steps call the rest."""

    def __init__(self, cursor: Cursors) -> None:
        self.cursor = cursor  # after the last row read
        self._rows, self._used = NO_ROWS, 0
        self._marks: Marks = marks_of(cursor[None][:0])
        self._ended = False

    @abstractmethod
    def more(self, wanted: int) -> tuple[Rows, Marks] | None:
        """The next rows, of any number but best about `wanted`; None at the end."""

    @abstractmethod
    def at_end(self) -> Cursors:
        """The cursor once `more` has ended, with whatever was dropped after the last row counted."""

    def peek(self, count: int) -> Rows:
        """The next rows, without moving on. Fewer than `count` only at the end."""
        parts = []
        missing = count - (len(self._rows) - self._used)
        while missing > 0 and not self._ended:
            check_cancelled()
            part = self.more(missing)
            self._ended = part is None
            if part is not None and len(part[0]):
                parts.append(part)
                missing -= len(part[0])
        if parts:
            if self._used < len(self._rows):
                parts.insert(0, self._buffered(len(self._rows)))
            self._used = 0
            self._rows, self._marks = parts[0] if len(parts) == 1 else _joined(parts)
        return self._rows.slice(self._used, self._used + count)

    def read(self, count: int) -> tuple[Rows, Marks]:
        self.peek(count)
        rows, marks = self._buffered(count)
        self._used += len(rows)
        if self._used == len(self._rows):
            self._rows, self._used = NO_ROWS, 0  # lets go of their blocks
        if len(rows) < count:
            self.cursor = self.at_end()
        elif count:
            self.cursor = marks(np.array([count - 1]))[0]
        return rows, marks

    def read_from(self, count: int) -> tuple[Rows, Marks]:
        """Like `read`, but its marks take a number of rows and not a row's index. 0 gives the cursor before them."""
        before = self.cursor
        rows, marks = self.read(count)
        if not len(rows):
            return rows, lambda counts: np.broadcast_to(before, (len(counts), len(before)))
        return rows, lambda counts: np.where(counts[:, None] > 0, marks(np.maximum(counts, 1) - 1), before)

    def _buffered(self, count: int) -> tuple[Rows, Marks]:
        marks, used = self._marks, self._used
        return self._rows.slice(used, used + count), (lambda rows: marks(rows + used)) if used else marks


class OpReader(Reader):
    """A reader that reads one other. Its cursor is `own`, a NamedTuple of integers, followed by the other's."""

    def __init__(self, upstream: Reader, own: Any) -> None:
        self.upstream, self.own = upstream, own  # `more` keeps `own` up to date
        super().__init__(self.at_end())

    def at_end(self) -> Cursors:
        return np.concatenate([self.own, self.upstream.cursor])


def marks_of(cursors: Cursors) -> Marks:
    return lambda rows: cursors[rows]


def marks_with(own: Sequence[Ints], upstream: Cursors) -> Marks:
    """From a step's cursor in which each field has a value for each row, and the upstream cursor for each row."""
    return marks_of(np.column_stack([*own, upstream]))


def _joined(parts: Sequence[tuple[Rows, Marks]]) -> tuple[Rows, Marks]:
    cursors = np.concatenate([marks(np.arange(len(rows))) for rows, marks in parts])
    return Rows.concat([rows for rows, _ in parts]), marks_of(cursors)


@dataclass(frozen=True)
class Streaming:
    fields: tuple[Field, ...]
    open: Callable[[int, int, Cursors], Reader]  # (lane, pass, cursor)
    size: int | None = None  # where it is known

    def then(self, change: Callable[[Rows], Rows]) -> Streaming:
        """With `change` applied to all rows. It must give one row for each."""
        return replace(self, open=_ChangedLanes(*_chained(self.open, change)))

    def without_threaded_tail(self) -> tuple[Streaming, Change | None]:
        """Takes off its last changes if they run on threads of their own, and so gain nothing from running by lane.

        The loader applies them to a rank's rows, all at once, while it reads the next rows. Ranks that share a lane
        then do not repeat that work.
        """
        inner, tail = _threaded_tail(self.open)
        return replace(self, open=inner), tail

    def stream(self, context: Context) -> Streaming:
        return self

    def start(self) -> Cursors:
        return np.zeros(len(self.fields), np.int64)

    def behind(self, context: Context, cursor: type[C], reader: Callable[[Reader, C, int, int], Reader]) -> Streaming:
        """Makes the streaming step that follows this one, with the fields of `cursor` in front of this one's.

        `reader` opens one of its lanes, given this step's reader, its own cursor, the lane and the pass.
        """
        count = len(cursor._fields)

        def open_lane(lane: int, pass_: int, values: Cursors) -> Reader:
            return reader(self.open(lane, pass_, values[count:]), cursor._make(values[:count].tolist()), lane, pass_)

        return Streaming((*(Field(context.path, name) for name in cursor._fields), *self.fields), open_lane)


class Gaps(NamedTuple):
    """The positions of an indexed step whose rows are excluded. They keep their numbers, and are never fetched."""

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

    def then(self, change: Callable[[Rows], Rows]) -> Indexed:
        return replace(self, fetch=_ChangedFetch(*_chained(self.fetch, change)))

    def without_threaded_tail(self) -> tuple[Indexed, Change | None]:
        """As that of `Streaming`."""
        inner, tail = _threaded_tail(self.fetch)
        return replace(self, fetch=inner), tail

    def stream(self, context: Context) -> Streaming:
        """The same rows, for a streaming step to read."""
        offset = Field(context.path, "offset", context.share, self.progress)
        return Streaming((offset,), lambda *where: _InOrder(self, context, *where), None if self.gaps else self.size)


Bound = Indexed | Streaming


@dataclass(frozen=True)
class _ChangedFetch:
    inner: Callable[[Slots], Rows]
    change: Change

    def __call__(self, slots: Slots) -> Rows:
        return self.change(self.inner(slots))


@dataclass(frozen=True)
class _ChangedLanes:
    inner: Callable[[int, int, Cursors], Reader]
    change: Change

    def __call__(self, lane: int, pass_: int, cursor: Cursors) -> Reader:
        return _Changed(self.inner(lane, pass_, cursor), self.change)


def _chained(inner: Any, change: Change) -> tuple[Any, Change]:
    """A change that directly follows `Changes` joins them."""
    if isinstance(inner, _ChangedFetch | _ChangedLanes) and isinstance(inner.change, Changes):
        return inner.inner, inner.change.then(change)
    return inner, change


def _threaded_tail(last: Any) -> tuple[Any, Change | None]:
    if isinstance(last, _ChangedFetch | _ChangedLanes) and isinstance(last.change, Changes) and last.change.threads:
        return last.inner, last.change
    return last, None


class _InOrder(Reader):
    def __init__(self, indexed: Indexed, context: Context, lane: int, pass_: int, cursor: Cursors) -> None:
        super().__init__(cursor)
        self._context, self._lane, self._pass = context, lane, pass_
        self._indexed, self._offset = indexed, int(cursor[0])
        self._excluded = 0  # rows in a run

    def more(self, wanted: int) -> tuple[Rows, Marks] | None:
        start, size, lanes = self._offset, self._indexed.size, self._context.lanes
        wanted = max(wanted, min(self._excluded, _MOST_EXCLUDED))
        if size is not None:
            wanted = min(wanted, lane_size(size, self._lane, lanes) - start)
        if wanted <= 0:
            return None
        self._offset += wanted
        offsets = np.arange(start, self._offset)
        slots = Slots(np.full(wanted, self._pass), offsets * lanes + self._lane)
        if gaps := self._indexed.gaps:
            kept = gaps.since(slots) == NEVER
            offsets, slots = offsets[kept], Slots(slots.passes[kept], slots.positions[kept])
            self._excluded = 0 if len(offsets) else self._excluded + wanted
            if size is None and self._excluded > STARVED_PASSES * gaps.period + _MOST_EXCLUDED:
                raise all_excluded(self._context, self._lane)
        return self._indexed.fetch(slots) if len(offsets) else NO_ROWS, marks_of(offsets[:, None] + 1)

    def at_end(self) -> Cursors:
        return np.array([self._offset])


def all_excluded(context: Context, lane: int) -> DataError:
    return DataError(
        f"Every row that lane {lane} of {name_of(context.path)!r} is dealt is excluded. Give the source a weight of 0 "
        "or, in a new run, shuffle it."
    )


class _Changed(Reader):
    def __init__(self, upstream: Reader, change: Callable[[Rows], Rows]) -> None:
        super().__init__(upstream.cursor)
        self._upstream, self._change = upstream, change

    def more(self, wanted: int) -> tuple[Rows, Marks] | None:
        rows, marks = self._upstream.read(wanted)
        return (self._change(rows), marks) if len(rows) else None

    def at_end(self) -> Cursors:
        return self._upstream.cursor
