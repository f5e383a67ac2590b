"""A run's history: all that decides its order, as it was served and as it is planned.

It is the part of a state that stays the same from step to step, stored under the key "setup". It counts in ticks: the
batches of data, served or skipped. Until something is skipped, a tick is a step.
"""

from __future__ import annotations

import base64
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeVar

import msgspec

from plait.core import Context, Entries, Field, Op, Retired, SourcePath, WeightPhases, from_step
from plait.core.context import BatchSchedule
from plait.runtime.runtime import Runtime
from plait.sources.row_set import RowSet

T = TypeVar("T")


class Chain(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A source or a mix, with the steps that follow it."""

    path: SourcePath
    steps: str
    data: str = ""  # a source's files, rows and fingerprint
    size: int | None = None
    # A mix's, as served and as planned. `set_weights` may be called thousands of times, so it stores text: the base64
    # of a float64 for each name in the last dict before it.
    weights: list[tuple[int, dict[str, float] | str]] = []
    asked: str = ""  # a hash of the weights that the pipeline gave, to tell when they change
    plan: Entries | None = None  # weights by rows or tokens, which move when the batch size or the length does
    excluded: list[tuple[int, str]] = []  # (first tick, the rows that were added to the excluded ones then)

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


class History(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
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

    def tick_at(self, step: int) -> int:
        """Where a step begins, before the batches that are skipped at it."""
        return step + sum(count for at, count in self.skips if at < step)

    def step_at(self, tick: int) -> int:
        for at, count in self.skips:
            if tick <= at:
                break
            tick = max(at, tick - count)
        return tick

    def after_skip(self, tick: int) -> int:
        """The tick of the next batch that is served."""
        return self.tick_at(self.step_at(tick) + 1) - 1

    def next_skip(self, tick: int) -> int | None:
        return next((start for at, _ in self.skips if (start := self.tick_at(at)) > tick), None)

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

    def context(self, pipeline: Op, epoch: int, start: int, since: int, runtime: Runtime) -> Context:
        """For binding the epoch that begins at `start`, with the lengths up to `since`.

        Changes made in later epochs must not reach into it.
        """

        def past(phases: list[tuple[int, T]]) -> list[tuple[int, T]]:
            return phases if jump is None else [phase for phase in phases if phase[0] < jump[0]]

        jump, present, fields = self.next_jump(start), {path for path, _ in pipeline.walk()}, self.cursor_fields()
        retired = {
            chain.path: Retired(
                chain.size,
                tuple(each for each in fields if each[0][: len(chain.path)] == chain.path),
                bool(chain.excluded),
            )
            for chain in self.chains
            if chain.path not in present
        }
        weights = {chain.path: past(chain.phases()) for chain in self.chains if chain.weights}
        batches = BatchSchedule(past(self.batch_sizes), start)
        lengths = [phase for phase in from_step(self.lengths, start) if phase[0] <= since] if self.lengths else []
        context = Context(
            runtime, self.seed, self.lanes, epoch, batches, weights, retired, self.drop_last, lengths=lengths
        )
        return context.timed_by(lambda lane, tick: batches.position(tick) // self.lanes)
