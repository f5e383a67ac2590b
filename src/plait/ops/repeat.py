"""Passing over the same data again, each time in a new order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from plait.core import (
    COUNTERS,
    Bound,
    Context,
    Cursors,
    Field,
    Indexed,
    Marks,
    Op,
    Reader,
    Shuffling,
    Slots,
    SourcePath,
    Streaming,
    Traits,
    Transform,
    name_of,
)
from plait.core.protocols import MOST_POSITIONS, STARVED_PASSES
from plait.errors import DataError, StateError, wrong
from plait.order.hashing import Ints
from plait.rows import Rows

ENDLESS_PASSES = 2**24  # pass numbers set aside for an endless repeat in each pass of a repeat around it


@dataclass(frozen=True, eq=False)
class Repeat(Transform):
    times: int | None

    def __post_init__(self) -> None:
        if self.upstream.traits.endless:  # it is never bound: a plan passes it on to the sources of a mix
            return
        self.refuse_after_schedule()
        if not self.upstream.traits.indexed:
            self.refuse_after_batches()
        if max(self.times or 0, self.traits.source_rows or 0) > MOST_POSITIONS:
            raise wrong("times", f"repeat({self.times}) gives more than 2**60 rows. For ever, leave out the count.")

    @cached_property
    def planned(self) -> bool:
        return self.upstream.planned

    def derive(self) -> Traits:
        traits = self.upstream.traits
        if self.times is None:
            return replace(traits, size=None, endless=True)
        size, rows = (count and count * self.times for count in (traits.size, traits.source_rows))
        return replace(traits, size=size, source_rows=rows)

    def describe(self) -> str:
        return f"repeat({'' if self.times is None else self.times})"

    def shuffled(self, how: Shuffling) -> Op:
        return replace(self, upstream=self.upstream.shuffled(how))

    def passes(self, path: SourcePath, times: float) -> dict[SourcePath, float]:
        return self.upstream.passes(path, times * (self.times or 1))

    def project(self, names: Set[str]) -> Op:
        return replace(self, upstream=self.upstream.project(names))

    def bind(self, context: Context) -> Bound:
        if self.traits.by_batch and len(context.batches.phases) > 1:
            raise StateError(f"The batch size cannot change when {self.traits.by_batch} is repeated.")
        upstream = self.upstream.bind(context.timed_by(None))
        return self._indexed(upstream, context) if isinstance(upstream, Indexed) else self._streaming(upstream, context)

    def _indexed(self, upstream: Indexed, context: Context) -> Indexed:
        """The passes lie end to end and are dealt out as one sequence, so no lane always gets the leftover rows."""
        size, filled, gaps = upstream.size or 0, upstream.filled, upstream.gaps

        def inner(slots: Slots) -> Slots:
            if not size:
                raise DataError(
                    f"{name_of(context.path)!r} is repeated, but has no rows. Check its filters, or leave it out."
                )
            passes, positions = np.divmod(slots.positions, size)
            return Slots(slots.passes * (self.times or ENDLESS_PASSES) + passes, positions)

        def progress(rows: float) -> dict[SourcePath, float]:
            passes, rest = divmod(rows, size or 1)
            total = Counter(upstream.progress(rest))
            total.update({path: passes * share for path, share in upstream.progress(size).items()})
            return dict(total)

        return Indexed(
            None if self.times is None else size * self.times,
            lambda slots: upstream.fetch(inner(slots)),
            progress,
            (lambda starts: filled(starts % size)) if filled and size else None,
            upstream.short_rows * (self.times or 1),
            gaps and gaps._replace(since=lambda slots: gaps.since(inner(slots))),
            upstream.late,
        )

    def _streaming(self, upstream: Streaming, context: Context) -> Streaming:
        passes = Field(
            context.path, "pass", progress=lambda total: self.upstream.passes(context.path, total / context.lanes)
        )
        size = None if self.times is None or upstream.size is None else upstream.size * self.times
        return Streaming(
            (passes, *upstream.fields), lambda *where: _Passes(self, upstream, context, *where), size, upstream.late
        )


class _Passes(Reader):
    def __init__(
        self, op: Repeat, upstream: Streaming, context: Context, lane: int, outer: int, cursor: Cursors
    ) -> None:
        self._op, self._upstream, self._context, self._lane = op, upstream, context, lane
        self._first_pass = outer * (op.times or ENDLESS_PASSES)
        self._pass = int(cursor[0])
        self._reader = self._open(cursor[1:])
        self._empty_passes = 0
        super().__init__(self.at_end())

    def more(self, wanted: int) -> tuple[Rows, Marks] | None:
        while True:
            rows, marks = self._reader.read(wanted)
            if len(rows):
                self._empty_passes = 0
                return rows, self._with_pass(marks)
            if self._pass + 1 == self._op.times:
                return None
            self._check_starvation()
            self._pass += 1
            counters = np.array([field.name in COUNTERS for field in self._upstream.fields])
            self._reader = self._open(np.where(counters, self._reader.cursor, 0))

    def at_end(self) -> Cursors:
        return np.concatenate([[self._pass], self._reader.cursor])

    def _open(self, cursor: Cursors) -> Reader:
        # Each pass reads the next upstream lane. So no lane always gets the leftover rows, or a part of the data
        # that a filter empties.
        lane = (self._lane + self._pass) % self._context.lanes
        return self._upstream.open(lane, self._first_pass + self._pass, cursor)

    def _with_pass(self, marks: Marks) -> Marks:
        pass_ = self._pass

        def with_pass(rows: Ints) -> Cursors:
            return np.column_stack([np.full(len(rows), pass_), marks(rows)])

        return with_pass

    def _check_starvation(self) -> None:
        self._empty_passes += 1
        lanes = self._context.lanes
        # A lane sees a lanes-th of the data in a pass, and may be dealt none of a small source's few good rows.
        if self._op.times is None and self._empty_passes > lanes * STARVED_PASSES:
            raise DataError(
                f"{name_of(self._context.path)!r} is repeated, but lane {self._lane} of {lanes} has given nothing "
                f"for {self._empty_passes - 1} passes. Check that its filters keep rows; if it is too small to "
                "fill a packed row in each lane, repeat before packing."
            )
