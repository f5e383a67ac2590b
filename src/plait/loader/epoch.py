"""One epoch of a pipeline as one rank sees it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from plait.core import Cursors, Field, Indexed, Streaming
from plait.core.gaps import without_gaps
from plait.loader.history import History
from plait.loader.ranks import Part, Rank
from plait.loader.stages import Stages
from plait.loader.state import StateWriter
from plait.order.hashing import Ints
from plait.order.mixer import NEVER
from plait.runtime.runtime import Runtime

_REMOTE_LANES = 8  # read at once, however few the cores


@dataclass(eq=False)
class Epoch:
    """Making one binds the pipeline. That one binding then serves both questions and reading."""

    stages: Stages
    rank: Rank
    last: str | None
    runtime: Runtime
    history: History
    number: int = 0
    start: int = 0  # the tick at which it begins
    since: int = 0  # it is bound with the length and the excluded rows of this tick, which is `start` or later
    followed: Sequence[int] | None = None  # the lanes to follow, if they are not the rank's

    def __post_init__(self) -> None:
        self.form = self.stages.at(self.history, self.start, self.since)
        self.pipeline = root = self.form.root
        context = self.history.context(self.form, self.number, self.start, self.since, self.runtime)
        # What an indexed pipeline fetches is the rank's slice already.
        self.plans_whole = self.stages.plan.rules is not None  # every rank then looks at all of each global batch
        references = root.planned and (self.plans_whole or not root.traits.indexed)
        self.context = replace(context, references=references, own_columns=True)
        self.reading = Rank(0, 1, True) if self.plans_whole else self.rank
        self.bound = bound = without_gaps(root.bind(self.context), self.context)
        self.lanes = self.reading.lanes(self.history.lanes) if self.followed is None else self.followed
        self.fields: tuple[Field, ...] = ()
        self.indexed, self.mixes_batches, self.short_rows = False, False, 0  # the rows in batches that are not full
        if isinstance(bound, Indexed):
            self.indexed, self.mixes_batches, self.short_rows = True, bound.filled is not None, bound.short_rows
        else:
            self.fields = bound.fields
        self.jump = self.history.next_jump(self.start)
        self.end: int | None = None  # the tick after its last, where known
        if bound.size is not None:
            end, rest = (int(each[0]) for each in self.context.batches.locate(np.array([bound.size])))
            self.end, self.short_rows = end + (rest > 0 and self.last != "drop"), self.short_rows or rest
        last = min(self.end or NEVER, self.jump[0] if self.jump else NEVER)
        starts = self.stages.starts(self.history, self.start)
        self.next_stage = next((tick for tick in starts if self.since < tick < last), None)
        self.planned_end: int | None = None  # in place of `end`, once `Position.end` has planned up to there

    def another(self, number: int, start: int) -> Epoch:
        return replace(self, number=number, start=start, since=start)

    @cached_property
    def last_stage(self) -> Epoch:
        """For questions only. Binding each stage on the way raises whatever would refuse it later."""
        if self.next_stage is None:
            return self
        with closing(Runtime()) as runtime:  # another, so that this one's keeps what it remembers
            epoch = self
            while epoch.next_stage is not None:
                epoch = replace(epoch, runtime=runtime, since=epoch.next_stage)
            return epoch

    @cached_property
    def dry(self) -> Streaming:
        """Another binding of a streaming pipeline, which gives the same cursors and reads as little as it can."""
        return self.bind_dry()

    def bind_dry(self, **changes: Any) -> Streaming:
        context = replace(self.context, references=True, dry=True, sources=[], **changes)
        return self.pipeline.bind(context).stream(context)

    @cached_property
    def writer(self) -> StateWriter:
        return StateWriter(self.history.with_fields(self.fields))

    @property
    def reading_threads(self) -> int:
        """How many lanes are best read at once."""
        traits = self.pipeline.traits
        if self.form.has_iterable or (self.pipeline.planned and not traits.remote):
            return 1
        # One thread more than the cores keeps them all busy while a lane runs its Python.
        return max(self.runtime.cores + 1 if traits.releases_gil else 1, _REMOTE_LANES if traits.remote else 1)

    def first_cursors(self) -> Cursors:
        return np.zeros((len(self.lanes), len(self.fields)), np.int64)

    def parts(self, size: int, starts: Ints, filled: Ints) -> tuple[list[Part], Ints]:
        """The parts that this rank reads of the batches that start at these positions, and all positions in those."""
        if not self.history.batches:
            self.rank.check(size)
        reals, pad = filled.tolist(), self.last == "pad" and not self.plans_whole
        distinct = {real: self.reading.part(size, self.history.lanes, real, pad) for real in set(reals)}
        parts = [distinct[real] for real in reals]
        if len(distinct) == 1:
            return parts, (starts[:, None] + parts[0].positions).ravel()
        return parts, np.concatenate([start + part.positions for start, part in zip(starts, parts, strict=True)])
