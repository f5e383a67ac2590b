"""Where a rank stands in a run, and moving that place: to the next epoch, to a step, or to a saved state."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import msgspec

from plait.core.context import Context
from plait.core.protocols import Cursors
from plait.core.step import Step
from plait.errors import ConfigError, StateError
from plait.loader.epoch import End, Epoch
from plait.loader.ranks import Rank, choose_lanes
from plait.loader.setup import Setup, new_setup, resumed_setup
from plait.loader.state import StateWriter, cursors_for, read_state


@dataclass(frozen=True)
class Job:
    """A loader's arguments, as far as they bear on which rows it reads."""

    pipeline: Step
    batch_size: int
    seed: int
    lanes: int | None
    rank: Rank
    last: str | None
    memory: int | None

    def setup(self, lanes: int | None) -> Setup:
        chosen = choose_lanes(self.pipeline, self.batch_size, lanes)
        return new_setup(self.pipeline, self.seed, chosen, self.batch_size, self.last == "drop")


@dataclass(frozen=True)
class Timeline:
    """An epoch of a job, and a step in it. Immutable, so that a failed move leaves the loader as it was."""

    job: Job
    setup: Setup
    number: int = 0  # of the epoch
    start: int = 0  # the step at which the epoch began
    step: int = 0
    saved_cursors: Cursors | None = None  # None: all zero

    def bind(self) -> Epoch:
        job, jump = self.job, self.next_jump
        context = Context.start(self.setup.history(job.pipeline, jump and jump[0]), self.number, self.start, job.memory)
        return Epoch(job.pipeline, context, job.rank, job.last or "keep")

    @cached_property
    def epoch(self) -> Epoch:
        """For questions only: reading binds one of its own, and closes it."""
        return self.bind()

    @cached_property
    def writer(self) -> StateWriter:
        return StateWriter(self.setup.with_fields(self.epoch.fields))

    @property
    def cursors(self) -> Cursors:
        return self.epoch.start() if self.saved_cursors is None else self.saved_cursors

    @property
    def next_jump(self) -> tuple[int, int] | None:
        """After a seek back: where this epoch was once left for another."""
        return next((jump for jump in self.setup.jumps if jump[0] > self.start), None)

    def at(self, step: int, cursors: Cursors | None) -> Timeline:
        return replace(self, step=step, saved_cursors=cursors)

    def next_epoch(self) -> Timeline:
        jump = self.next_jump
        number = jump[1] if jump and jump[0] == self.step else self.number + 1
        return Timeline(self.job, self.setup, number, self.step, self.step)

    def with_epoch(self, number: int) -> Timeline:
        jumps = [*(jump for jump in self.setup.jumps if jump[0] < self.step), (self.step, number)]
        return Timeline(self.job, msgspec.structs.replace(self.setup, jumps=jumps), number, self.step, self.step)

    def seek(self, step: int) -> Timeline:
        start, number = max(jump for jump in [(0, 0), *self.setup.jumps] if jump[0] <= step)
        here = self
        if start > self.start or step < self.start:
            here = Timeline(self.job, self.setup, number, start, start)
        elif step < self.step:
            here = self.at(self.start, None)
        while True:
            here, ended = here._skip_to(step) if here.epoch.indexed else here._read_to(step)
            if not ended:
                return here
            if here.step == here.start:
                if step == here.step:
                    return here
                raise ConfigError(f"Cannot seek to step {step}: the dataset gives no batches.")
            here = here.next_epoch()

    def _skip_to(self, step: int) -> tuple[Timeline, bool]:
        end = self.epoch.end
        if end is None or step < end:
            return self.at(step, None), False
        history = self.epoch.context.history
        changes = [at for phases in (history.batch_sizes, *history.weights.values()) for at, _ in phases]
        # Every epoch that ends before the next change is as long as this one.
        alike = min([step, *(at - 1 for at in changes if at > self.start)]) - self.start
        skipped = max(0, alike // (end - self.start) - 1) if end > self.start else 0
        shift = skipped * (end - self.start)
        return Timeline(self.job, self.setup, self.number + skipped, self.start + shift, end + shift), True

    def _read_to(self, step: int) -> tuple[Timeline, bool]:
        epoch, at, cursors = self.bind(), self.step, self.cursors
        # One step more shows whether a finite epoch has a batch at this step.
        stop = step if self.job.pipeline.traits.endless else step + 1
        with closing(epoch.context):
            for chunk in epoch.chunks(at, cursors, stop):
                if isinstance(chunk, End):
                    return self.at(at, cursors), True
                ledger = chunk.ledger
                at = min(step, ledger.first_step + len(ledger.parts))
                cursors = ledger.cursors[at - ledger.first_step]
                if ledger.first_step + len(ledger.parts) > step:
                    break
        return self.at(at, cursors), False


def restored(job: Job, given: Any) -> Timeline:
    state = read_state(given)
    try:
        ours = job.setup(state.setup.lanes if job.lanes is None else job.lanes)
    except ConfigError as error:
        ours = msgspec.structs.replace(job.setup(1), lanes=state.setup.lanes)
        resumed_setup(job.pipeline, state.setup, ours, state.step, (0, 0))
        raise StateError(f"This state was saved with {state.setup.lanes} lanes, which a run keeps. {error}") from None
    timeline = Timeline(
        job,
        resumed_setup(job.pipeline, state.setup, ours, state.step, (state.epoch_start, state.epoch)),
        state.epoch,
        state.epoch_start,
    )
    epoch = timeline.epoch
    if epoch.mixes_batches and epoch.short_rows and state.setup.drop_last != ours.drop_last:
        then, now = ('"drop"' if setup.drop_last else '"keep" or "pad"' for setup in (state.setup, ours))
        raise StateError(f'With per="batch", `last` decides the order. It was {then}, and is now {now}.')
    return timeline.at(state.step, cursors_for(state, epoch))
