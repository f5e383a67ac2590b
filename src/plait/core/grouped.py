"""The reader of ops that turn a group of upstream rows into any number of rows.

The cursor says which group is in hand and how many of its rows are `used`, and its upstream part stays at that
group's first input. A resume makes the group again and drops the used rows. If groups of two inputs give three and
two rows:

    row                 a0   a1   a2   b0   b1
    group after it       0    0    1    1    2
    used after it        1    2    0    1    0
    upstream rows read   0    0    2    2    4

That cursor lags behind the rows served, by up to a group. So `in_groups` adds a second copy of the upstream fields
that count passes, which keeps pace with the rows. Only `stats()` reads it.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from plait.core.context import Context
from plait.core.op import StarvationGuard, Transform
from plait.core.protocols import Field, Streaming
from plait.core.reader import Cursors, Marks, OpReader, Reader, marks_with
from plait.order.grouping import offsets_of, ranges, sizes_of
from plait.order.hashing import Ints
from plait.rows import Rows

AHEAD = "ahead"  # the name of each field of that copy


class GroupCursor(NamedTuple):
    """An op with counters declares a cursor of its own: these two fields, and then the counters."""

    group: int
    used: int


class Groups(NamedTuple):
    rows: Rows  # those of one group after another
    sizes: Ints  # how many of them each group has; 0 is allowed
    inputs: Ints  # where each group starts among the upstream rows, and last where they end
    group_counts: Mapping[str, Ints] = {}  # by counter: what each group adds, from its first row on
    row_counts: Mapping[str, Ints] = {}  # by counter: what each row adds


class GroupReader(OpReader):
    ahead: Sequence[int] = []  # the upstream fields that its cursor has a second copy of

    @abstractmethod
    def next_groups(self, first: int, wanted: int) -> Groups | None:
        """Whole groups from number `first` on, with about `wanted` rows; None at the end.

        It may only `peek` at `self.upstream`. A group must come out the same whichever others are made with it.

        Rows that are made from one input share its origin. So `trace` names that input for each, `stats()` counts each
        as a document, and a later `map(with_rng=True)` draws the same numbers for all of them.
        """

    def more(self, wanted: int) -> tuple[Rows, Marks] | None:
        first, used = self.own.group, self.own.used  # `used` is above 0 only in the first call after a resume
        groups = self.next_groups(first, used + wanted)
        # At the end, reading one row too many makes the upstream ops count what they dropped after their last.
        _, upstream = self.upstream.read_from(1 if groups is None else int(groups.inputs[-1]))
        if groups is None:
            return None
        sizes = groups.sizes
        group, within = np.arange(len(sizes)).repeat(sizes), ranges(np.ones_like(sizes), sizes)  # `within` from 1
        ends_group = within == sizes[group]
        done = group + ends_group
        after_row = {"group": first + done, "used": within * ~ends_group}
        after_all = {"group": first + len(sizes), "used": 0}
        for name in self.own._fields[2:]:
            by_group = offsets_of(groups.group_counts.get(name, 0 * sizes))
            by_row = offsets_of(groups.row_counts.get(name, 0 * group))
            added = by_group[group + 1] + by_row[1:]
            before = getattr(self.own, name) - (added[used - 1] if used else 0)  # the used rows are counted already
            after_row[name], after_all[name] = before + added, before + by_group[-1] + by_row[-1]
        self.own = self.own._replace(**after_all)
        own = [values[used:] for values in after_row.values()]
        if self.ahead:
            spent = groups.inputs[group] + sizes_of(groups.inputs)[group] * within // sizes[group]
            own += list(upstream(spent[used:])[:, self.ahead].T)
        return groups.rows.slice(used, len(groups.rows)), marks_with(own, upstream(groups.inputs[done[used:]]))

    def at_end(self) -> Cursors:
        return np.concatenate([self.own, self.upstream.cursor[self.ahead], self.upstream.cursor])


def in_groups(
    upstream: Streaming, context: Context, cursor: Any, reader: Callable[[Reader, Any, int, int], GroupReader]
) -> Streaming:
    """Like `upstream.behind`, for a GroupReader."""
    behind, count = upstream.behind(context, cursor, reader), len(cursor._fields)
    ahead = [index for index, field in enumerate(upstream.fields) if field.progress]
    if context.order == 1:
        return behind

    def open_lane(lane: int, pass_: int, values: Cursors) -> Reader:
        opened = behind.open(lane, pass_, np.delete(values, slice(count, count + len(ahead))))
        assert isinstance(opened, GroupReader)
        opened.ahead = ahead
        opened.cursor = np.insert(opened.cursor, count, values[count : count + len(ahead)])
        return opened

    copies = (Field(context.path, AHEAD, progress=upstream.fields[index].progress) for index in ahead)
    fields = (*behind.fields[:count], *copies, *(field._replace(progress=None) for field in upstream.fields))
    return replace(behind, fields=fields, open=open_lane)


def sifted(stream: Streaming, kept: Callable[[Rows], Any], op: Transform, context: Context) -> Streaming:
    """The rows that a function keeps. It adds no field to the cursor."""

    def open_lane(lane: int, pass_: int, cursor: Cursors) -> Reader:
        return _Sifted(stream.open(lane, pass_, cursor), kept, StarvationGuard(op, context, lane))

    return replace(stream, open=open_lane, size=None)


class _Sifted(Reader):
    def __init__(self, upstream: Reader, kept: Callable[[Rows], Any], guard: StarvationGuard) -> None:
        super().__init__(upstream.cursor)
        self._upstream, self._kept, self._guard, self._wasted = upstream, kept, guard, 0

    def more(self, wanted: int) -> tuple[Rows, Marks] | None:
        rows, marks = self._upstream.read(max(wanted, min(self._wasted, 4096)))
        if not len(rows):
            return None
        kept = np.flatnonzero(self._kept(rows))
        self._wasted = 0 if len(kept) else self._wasted + len(rows)
        self._guard.check(self._wasted, rows)
        return rows.take(kept), lambda indices: marks(kept[indices])

    def at_end(self) -> Cursors:
        return self._upstream.cursor
