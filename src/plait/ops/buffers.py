"""Rearranging each lane's rows a buffer at a time, which `shuffle_buffer` and `group_by_length` share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from plait.core import (
    Bound,
    Context,
    Cursors,
    Field,
    GroupCursor,
    GroupReader,
    Groups,
    Marks,
    OpReader,
    Reader,
    SourcePath,
    Streaming,
    Transform,
    in_groups,
    sifted,
)
from plait.errors import StateError
from plait.ops.read import first_late_exclusion
from plait.order.grouping import sizes_of
from plait.order.hashing import Ints
from plait.rows import Rows
from plait.sources.row_set import RowSet

Arrange = Callable[[Rows, int, int, int], Ints]  # (the rows of whole buffers, the first's number, lane, pass) -> order
Bind = Callable[[Context], Bound]


def in_buffers(op: Transform, bind: Bind, context: Context, size: int, arrange: Arrange) -> Streaming:
    """The rows of `bind`, rearranged within each buffer of `size` rows."""

    def buffered(inner: Context) -> Streaming:
        def open_lane(reader: Reader, own: GroupCursor, lane: int, pass_: int) -> GroupReader:
            return _Buffers(reader, own, size, lambda rows, first: arrange(rows, first, lane, pass_))

        upstream = bind(inner).stream(inner)
        return replace(in_groups(upstream, context, GroupCursor, open_lane), size=upstream.size)

    # The buffer in hand is filled already, so new weights in a mix upstream take effect with the next one.
    clock = context.clock
    inner = context.timed_by(clock and (lambda lane, step: -(-clock(lane, step) // size) * size))
    if (excluded_from := first_late_exclusion(op)) is None:
        return buffered(inner)
    if op.traits.packed or op.traits.by_batch:
        raise StateError(
            f"{op.explain()} has arranged {'packed rows' if op.traits.packed else 'whole batches'}, so no rows can "
            "be excluded before the next epoch. Pass over the batches with Loader.skip, or give the source weight 0."
        )
    if context.drop_after_grouping is not None:  # a later op leaves the excluded rows out
        return replace(buffered(inner), size=None)
    dropped: dict[SourcePath, RowSet] = {}
    inner = replace(inner, drop_after_grouping=dropped)
    stream = _with_switches(buffered, inner, size, excluded_from) if clock else buffered(inner)
    return sifted(stream, lambda rows: ~context.among(dropped, rows.origins), op, context)


def _with_switches(buffered: Callable[[Context], Streaming], inner: Context, size: int, after: int) -> Streaming:
    """Once rows are left out of the buffers, no clock can tell how far a lane is at a step.

    So each later change of weights begins a stage, and adds a field to the cursor: 1 more than the number of the buffer
    with which the lane switched to those weights. A lane fills it in when it is first opened in that stage.
    """
    below = {path: phases for path, phases in inner.weights.items() if path[: len(inner.path)] == inner.path}
    weights = {path: [phase for phase in phases if phase[0] <= inner.since] for path, phases in below.items()}
    steps = sorted({step for phases in weights.values() for step, _ in phases if step > after})
    inner, sources, clock = replace(inner, weights=weights), list(inner.sources), inner.clock
    stream = buffered(inner)
    if not steps or clock is None:
        return stream

    def open_lane(lane: int, pass_: int, cursor: Cursors) -> Reader:
        switches, own = cursor[: len(steps)], GroupCursor._make(cursor[len(steps) :][:2].tolist())
        switches = np.where(switches, switches, 1 + own.group + (own.used > 0))
        offsets = dict(zip(steps, ((switches - 1) * size).tolist(), strict=True))
        timed = replace(inner, sources=list(sources)).timed_by(lambda _, at: offsets.get(at, clock(lane, at)))
        return _Switches(buffered(timed).open(lane, pass_, cursor[len(steps) :]), switches)

    return replace(stream, fields=(*[Field(inner.path, "switch")] * len(steps), *stream.fields), open=open_lane)


class _Switches(OpReader):
    def more(self, wanted: int) -> tuple[Rows, Marks] | None:
        rows, marks = self.upstream.read(wanted)
        return (rows, lambda at: np.hstack([np.tile(self.own, (len(at), 1)), marks(at)])) if len(rows) else None


class _Buffers(GroupReader):
    def __init__(self, upstream: Reader, own: GroupCursor, size: int, arrange: Callable[[Rows, int], Ints]) -> None:
        super().__init__(upstream, own)
        self._size, self._arrange = size, arrange

    def next_groups(self, first: int, wanted: int) -> Groups | None:
        rows = self.upstream.peek(-(-wanted // self._size) * self._size)
        if not len(rows):
            return None
        edges = np.append(np.arange(0, len(rows), self._size), len(rows))
        return Groups(rows.take(self._arrange(rows, first)), sizes_of(edges), edges)
