"""A run's history: all that decides its order, as it was served and as it is planned.

It is the part of a state that stays the same from step to step, stored under the key "setup". It counts in ticks: the
batches of data, served or skipped. Until something is skipped, a tick is a step.
"""

from __future__ import annotations

import base64
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import accumulate
from operator import add
from typing import TypeVar

import msgspec

from plait.core import Context, Entries, Field, Retired, SourcePath, WeightPhases, from_step
from plait.core.context import BatchSchedule
from plait.plan.form import Form
from plait.plan.measurements import Measurement
from plait.plan.plan import Decided
from plait.runtime.runtime import Runtime
from plait.sources.row_set import RowSet

T = TypeVar("T")


class Chain(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A source or a mix, with the ops that follow it."""

    path: SourcePath
    steps: str
    data: str = ""  # a source's files, rows and fingerprint
    columns: dict[str, str] = {}  # the digests of those that `data` does not cover
    size: int | None = None
    # A mix's, as served and as planned. `set_weights` may be called thousands of times, so it stores text: the base64
    # of a float64 for each name in the last dict before it.
    weights: list[tuple[int, dict[str, float] | str]] = []
    asked: str = ""  # a hash of the weights that the pipeline gave, to tell when they change
    plan: Entries | None = None  # weights by rows or tokens, which move when the batch size or the length does
    excluded: list[tuple[int, str]] = []  # (first tick, the rows that were added to the excluded ones then)
    measured: Measurement | None = None
    costs: Measurement | None = None  # of the columns that the batches go by
    batch_size: int = 0  # of a source of the outermost mix, if each has its own
    repeats_sources: bool = False  # a mix's repeat() is applied to each of its sources
    # So that a source which comes back under another name can be told, for a source in a mix:
    files: str = ""  # the hashes of some of its files
    rows: str = ""  # its range, if it is not all of those files

    def phases(self) -> WeightPhases:
        phases, names = [], tuple[str, ...]()
        for tick, weights in self.weights:
            if isinstance(weights, str):
                phases.append((tick, _from_text(names, weights)))
            else:
                phases.append((tick, weights))
                names = tuple(sorted(weights))
        return phases

    def all_excluded(self) -> RowSet:
        return RowSet.union(RowSet.parse(rows) for _, rows in self.excluded)


def as_text(weights: dict[str, float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(weights)}d", *map(weights.get, sorted(weights)))).decode()


@lru_cache(2**14)
def _from_text(names: tuple[str, ...], text: str) -> dict[str, float]:
    return dict(zip(names, struct.unpack(f"<{len(names)}d", base64.b64decode(text)), strict=True))


class History(msgspec.Struct, frozen=True, dict=True, omit_defaults=True, forbid_unknown_fields=True):
    seed: int
    lanes: int
    batch_sizes: list[tuple[int, int]]  # (first tick, size)
    chains: list[Chain]  # retired ones too
    drop_last: bool = False
    jumps: list[tuple[int, int]] = []  # (tick, epoch) where set_epoch or a change pinned an epoch's start
    fields: str = ""  # a cursor's values, each as "<index of its chain>.<name>"
    size_plan: Entries | None = None  # the batch size, if it was given as a Schedule
    lengths: list[tuple[int, int]] = []  # (first tick, length) of packed rows, if it ever changes
    skips: list[tuple[int, int]] = []  # (step, the batches that are skipped before it)
    order: int = 1  # which release's defaults the run began with: 1 for those of 0.1 and 0.2
    first_length: int | None = None  # of packed rows
    one_stream: bool = False  # it has one lane, however many were asked for
    batches: str = ""  # the rules that decide which rows a batch has. With any, each row of the one lane is a batch
    parts: int = 0  # the lanes that those rules and `balance` go by
    is_draft: bool = False  # the run has not begun, and its sources are still to be measured

    @cached_property
    def _skipped(self) -> tuple[list[int], list[int], list[int]]:
        """Each skip's step and first tick, and the batches that are skipped before each and in all."""
        steps, before = [step for step, _ in self.skips], [0, *accumulate(count for _, count in self.skips)]
        return steps, list(map(add, steps, before)), before

    def tick_at(self, step: int) -> int:
        """Where a step begins, before the batches that are skipped at it."""
        steps, _, before = self._skipped
        return step + before[bisect_left(steps, step)]

    def step_at(self, tick: int) -> int:
        steps, ticks, before = self._skipped
        begun = bisect_left(ticks, tick)
        return max(steps[begun - 1], tick - before[begun]) if begun else tick

    def after_skip(self, tick: int) -> int:
        """The tick of the next batch that is served."""
        return self.tick_at(self.step_at(tick) + 1) - 1

    def next_skip(self, tick: int) -> int | None:
        ticks = self._skipped[1]
        return ticks[bisect_right(ticks, tick)] if ticks and ticks[-1] > tick else None

    def decided(self) -> Decided:
        """The defaults that the run began with, from which its plan is made again."""
        measurements = {chain.path: chain.measured for chain in self.chains}
        repeats = {chain.path: chain.repeats_sources for chain in self.chains if chain.weights}
        costs = {chain.path: chain.costs for chain in self.chains}
        return Decided(self.lanes, True, self.order, self.one_stream, measurements, repeats, self.parts, costs)

    def stages(self) -> list[int]:
        """The ticks from which rows have another length, or more are excluded."""
        return sorted({at for at, _ in self.lengths} | {at for chain in self.chains for at, _ in chain.excluded})

    def cursor_fields(self) -> list[tuple[SourcePath, str]]:
        pairs = (field.split(".") for field in self.fields.split())
        return [(self.chains[int(index)].path, name) for index, name in pairs]

    def with_fields(self, fields: Sequence[Field]) -> History:
        indices = {chain.path: index for index, chain in enumerate(self.chains)}
        return msgspec.structs.replace(self, fields=" ".join(f"{indices[each.path]}.{each.name}" for each in fields))

    def next_jump(self, start: int) -> tuple[int, int] | None:
        """Where the epoch that began at `start` was left for another. Only after a seek back is there such a tick."""
        return next((jump for jump in self.jumps if jump[0] > start), None)

    def with_jump(self, tick: int, epoch: int) -> History:
        return msgspec.structs.replace(self, jumps=[*(jump for jump in self.jumps if jump[0] < tick), (tick, epoch)])

    def context(self, form: Form, epoch: int, start: int, since: int, runtime: Runtime) -> Context:
        """For binding the epoch that begins at `start`, with the lengths up to `since`.

        Changes made in later epochs must not reach into it.
        """

        def past(phases: list[tuple[int, T]]) -> list[tuple[int, T]]:
            return phases if jump is None else [phase for phase in phases if phase[0] < jump[0]]

        jump, fields = self.next_jump(start), self.cursor_fields()
        retired = {
            chain.path: Retired(
                chain.size,
                tuple(each for each in fields if each[0][: len(chain.path)] == chain.path),
                bool(chain.excluded),
                self._is_endless(chain),
            )
            for chain in self.chains
            if chain.path not in form.chains
        }
        weights = {chain.path: past(chain.phases()) for chain in self.chains if chain.weights}
        batches = BatchSchedule(past(self.batch_sizes), start)
        lengths = [phase for phase in from_step(self.lengths, start) if phase[0] <= since] if self.lengths else []
        context = Context(runtime, self.seed, self.lanes, epoch, batches, weights, retired, self.drop_last)
        context = replace(context, order=self.order, lengths=lengths, since=since)
        return context.timed_by(lambda lane, tick: batches.position(tick) // self.lanes)

    def _is_endless(self, chain: Chain) -> bool:
        """Whether it is certain that a retired source or mix never ends."""
        sources = [each for each in self.chains if each.path and each.path[:-1] == chain.path]
        is_repeated = any(each.repeats_sources and each.path == chain.path[:-1] for each in self.chains)
        is_repeated = is_repeated or "repeat()" in chain.steps.split()
        return is_repeated or (bool(sources) and all(map(self._is_endless, sources)))
