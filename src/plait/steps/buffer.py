"""Rearranging runs of rows: a shuffle for streams, and batches of similar length."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from plait.errors import RowError, StateError
from plait.order.hashing import Ints, permutation
from plait.rows.columns import lengths_of
from plait.rows.table import Rows
from plait.steps.grouped import GROUP_FIELDS, Grouped
from plait.steps.protocol import Reader, Streaming
from plait.steps.run import Run
from plait.steps.step import After, Step, Traits

Arrange = Callable[[Rows, int, int, int], Ints]  # (rows, lane, pass, the run's number) -> their new order


@dataclass(frozen=True, eq=False)
class ShuffleRuns(After):
    size: int

    def __post_init__(self) -> None:
        self.refuse_after_batches()

    def derive(self) -> Traits:
        return replace(self.upstream.traits, indexed=False, shuffled=True)

    def describe(self) -> str:
        return f"shuffle_buffer({self.size})"

    def bind(self, run: Run) -> Streaming:
        def arrange(rows: Rows, *where: int) -> Ints:
            return permutation(run.key("buffer", len(self.chain()), *where), len(rows))

        return _in_runs(self.upstream, run, -(-self.size // run.lanes), arrange)


@dataclass(frozen=True, eq=False)
class GroupByLength(After):
    batches: int
    name: str

    def __post_init__(self) -> None:
        self.need_columns([self.name])
        self.refuse_after_batches()

    def derive(self) -> Traits:
        return replace(self.upstream.traits, indexed=False, by_batch="group_by_length", wants_one_lane=True)

    def describe(self) -> str:
        return f"group_by_length({self.name}, batches={self.batches})"

    def shuffled(self, window: int | None) -> Step:
        return replace(self, upstream=self.upstream.shuffled(window))

    def bind(self, run: Run) -> Streaming:
        if len(run.batches.phases) > 1:
            raise StateError("group_by_length has sorted rows into batches, so their size cannot change mid-epoch.")
        width = run.batches.size(run.first_step) // run.lanes

        def arrange(rows: Rows, lane: int, *where: int) -> Ints:
            lengths = lengths_of(self.column(rows, self.name))
            if lengths.min() < 0:
                with run.naming(rows):
                    raise RowError(int(lengths.argmin()), f"cannot group by length: {self.name!r} is not a list.")
            order = np.argsort(-lengths, kind="stable")
            whole = len(rows) // width
            # The key leaves out the lane, so that all lanes give their long rows at the same step.
            batches = order[: whole * width].reshape(whole, width)[permutation(run.key("lengths", *where), whole)]
            return np.concatenate([batches.ravel(), order[whole * width :]])

        return _in_runs(self.upstream, run, self.batches * width, arrange)


def _in_runs(step: Step, run: Run, size: int, arrange: Arrange) -> Streaming:
    # The run in hand is already drawn, so new weights below take hold with the next one.
    clock = run.clock
    inner = run.timed_by(clock and (lambda lane, at: -(-clock(lane, at) // size) * size))
    upstream = step.bind(inner).stream(inner)

    def open_lane(reader: Reader, lane: int, pass_: int, own: Ints) -> Reader:
        return _Runs(reader, own, size, lambda rows, number: arrange(rows, lane, pass_, number))

    return replace(upstream.behind(run, GROUP_FIELDS, open_lane), size=upstream.size)


class _Runs(Grouped):
    def __init__(self, upstream: Reader, own: Ints, size: int, arrange: Callable[[Rows, int], Ints]) -> None:
        super().__init__(upstream, own)
        self._size, self._arrange = size, arrange

    def next_group(self, number: int) -> tuple[Rows, Ints] | None:
        rows, _ = self.upstream.read(self._size)
        if not len(rows):
            return None
        return rows.take(self._arrange(rows, number)), np.zeros((len(rows) + 1, 0), np.int64)
