"""Rearranging runs of rows: a shuffle for streams, and batches of similar length."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from plait.core.context import Context
from plait.core.grouped import GROUP_FIELDS, Grouped, Groups
from plait.core.protocols import Reader, Streaming
from plait.core.step import Step, Traits, Transform
from plait.errors import RowError, StateError
from plait.order.grouping import sizes_of
from plait.order.hashing import Ints, hashes, permutation
from plait.rows.columns import lengths_of
from plait.rows.table import Rows

Arrange = Callable[[Rows, int, int, int], Ints]  # (whole runs, lane, pass, the first's number) -> their order


@dataclass(frozen=True, eq=False)
class BufferedShuffle(Transform):
    size: int

    def __post_init__(self) -> None:
        self.refuse_after_batches()

    def derive(self) -> Traits:
        return replace(self.upstream.traits, indexed=False, shuffled=True)

    def describe(self) -> str:
        return f"shuffle_buffer({self.size})"

    def bind(self, context: Context) -> Streaming:
        size = -(-self.size // context.lanes)

        def arrange(rows: Rows, lane: int, pass_: int, first: int) -> Ints:
            whole, rest = divmod(len(rows), size)
            keys = hashes(context.key("buffer", len(self.chain()), lane, pass_), first + np.arange(whole + 1))
            runs = permutation(keys[:whole, None], size if whole else 0) + size * np.arange(whole)[:, None]
            return np.concatenate([runs.ravel(), permutation(keys[whole:], rest) + size * whole])

        return _in_runs(self.upstream, context, size, arrange)


@dataclass(frozen=True, eq=False)
class GroupByLength(Transform):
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

    def bind(self, context: Context) -> Streaming:
        if len(context.batches.phases) > 1:
            raise StateError("group_by_length has sorted rows into batches, so their size cannot change mid-epoch.")
        width = context.batches.size(context.first_step) // context.lanes
        size = self.batches * width

        def arrange(rows: Rows, lane: int, pass_: int, first: int) -> Ints:
            lengths = lengths_of(self.column(rows, self.name))
            if lengths.min() < 0:
                with context.locate_errors(rows):
                    raise RowError(int(lengths.argmin()), f"cannot group by length: {self.name!r} is not a list.")
            arranged = []
            for number, start in enumerate(range(0, len(rows), size), first):
                order = start + np.argsort(-lengths[start : start + size], kind="stable")
                whole = len(order) // width
                # The key leaves out the lane, so that all lanes give their long rows at the same step.
                shuffled = permutation(context.key("lengths", pass_, number), whole)
                arranged += [order[: whole * width].reshape(whole, width)[shuffled].ravel(), order[whole * width :]]
            return np.concatenate(arranged)

        return _in_runs(self.upstream, context, size, arrange)


def _in_runs(step: Step, context: Context, size: int, arrange: Arrange) -> Streaming:
    # The run in hand is already drawn, so new weights below take hold with the next one.
    clock = context.clock
    inner = context.timed_by(clock and (lambda lane, at: -(-clock(lane, at) // size) * size))
    upstream = step.bind(inner).stream(inner)

    def open_lane(reader: Reader, lane: int, pass_: int, own: Ints) -> Reader:
        return _Runs(reader, own, size, lambda rows, number: arrange(rows, lane, pass_, number))

    return replace(upstream.behind(context, GROUP_FIELDS, open_lane), size=upstream.size)


class _Runs(Grouped):
    def __init__(self, upstream: Reader, own: Ints, size: int, arrange: Callable[[Rows, int], Ints]) -> None:
        super().__init__(upstream, own)
        self._size, self._arrange = size, arrange

    def next_groups(self, first: int, wanted: int) -> Groups | None:
        rows = self.upstream.peek(-(-wanted // self._size) * self._size)
        if not len(rows):
            return None
        edges = np.append(np.arange(0, len(rows), self._size), len(rows))
        nothing = np.zeros((len(rows), 0), np.int64)
        return Groups(rows.take(self._arrange(rows, first)), sizes_of(edges), edges, nothing[: len(edges) - 1], nothing)
