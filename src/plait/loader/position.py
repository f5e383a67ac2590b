"""Where a rank stands in a run, and moving it: to another epoch, or to a step."""

from __future__ import annotations

from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from plait.core import Cursors, losses_between
from plait.errors import ConfigError
from plait.loader.chunks import EpochEnd
from plait.loader.epoch import Epoch
from plait.loader.stats import Passes, Served, fastest_passes_in, passes_before, passes_in
from plait.loader.walk import Walked, walk
from plait.order.mixer import NEVER


class Position(NamedTuple):
    """All that changes as batches are handed over. The loader replaces it whole, so that another thread never sees
    half of a change, and a move that fails leaves the loader as it was.

    Within an epoch, a position stands before the skip and the new stage of its tick. `onward` passes them.
    """

    epoch: Epoch
    tick: int
    cursors: Cursors  # [this rank's lanes, fields]
    served: Served
    earlier_passes: Passes  # over each source, in the epochs before this one

    @property
    def step(self) -> int:
        return self.epoch.history.step_at(self.tick)

    def state(self) -> dict[str, Any]:
        epoch = self.epoch
        lanes = (0, []) if epoch.indexed else (epoch.lanes[0], self.cursors.tolist())
        return epoch.writer.write(self.step, epoch.number, epoch.start, *lanes)

    def passes(self) -> Passes:
        return self._with_earlier(passes_in(self.epoch, self.tick, self.cursors))

    def fastest_passes(self) -> Passes:
        return self._with_earlier(fastest_passes_in(self.epoch, self.tick, self.cursors))

    def _with_earlier(self, now: Passes) -> Passes:
        return {path: passes + self.earlier_passes.get(path, 0.0) for path, passes in now.items()}

    def onward(self) -> tuple[Position, bool]:
        """Where reading goes on, and whether that is the start of the next epoch."""
        jump = self.epoch.jump[0] if self.epoch.jump else NEVER
        target = min(self.epoch.history.after_skip(self.tick), jump)
        epoch, tick, cursors, ended = walk(Walked(self.epoch, self.tick, self.cursors), target, False)
        here = self._replace(epoch=epoch, tick=tick, cursors=cursors)
        return (here.in_next_epoch(None), True) if ended or tick == jump else (here, False)

    def end(self) -> int | None:
        """The tick after the epoch's last, if that can be known without reading a row."""
        epoch, last = self.epoch, self.epoch.last_stage
        if last.end is not None or last.pipeline.traits.endless or not last.pipeline.planned:
            return last.end
        if epoch.planned_end is None:
            target = epoch.jump[0] if epoch.jump else NEVER
            epoch.planned_end = walk(Walked(epoch, self.tick, self.cursors), target, False).tick
        return epoch.planned_end

    def in_epoch(self, number: int) -> Position:
        """The start of the epoch that `set_epoch` asks for."""
        tick = self.epoch.history.after_skip(self.tick)
        history = self.epoch.history.with_jump(tick, number)
        epoch = replace(self.epoch, history=history, number=number, start=tick, since=tick)
        return Position(epoch, tick, epoch.first_cursors(), self.served, self.passes())

    def in_next_epoch(self, end: EpochEnd | None) -> Position:
        """Without an `end`, the epoch's last rows were skipped, or it is being left where `set_epoch` once left it."""
        here = self
        if end is not None:
            lost = losses_between(self.epoch.fields, self.cursors, end.cursors)
            lost["last_batch_rows"] += end.dropped_rows
            here = self._replace(cursors=end.cursors, served=self.served._replace(before=self.served.before + lost))
        epoch = next_epoch(self.epoch, self.tick)
        return Position(epoch, self.tick, epoch.first_cursors(), here.served, here.passes())

    def at(self, epoch: Epoch, tick: int, cursors: Cursors) -> Position:
        """After a seek or a load."""
        passes = self.earlier_passes if epoch.start == self.epoch.start else passes_before(epoch)
        return Position(epoch, tick, cursors, self.served, passes)

    def seek(self, step: int) -> Position:
        here = self._seek(self.epoch.history.tick_at(step))
        served = self.epoch.history.after_skip(here.tick)
        if served > here.tick and (here.epoch.jump or not here.epoch.pipeline.traits.endless):
            there = here._seek(served)
            if there.epoch.start > here.epoch.start:  # the skip leads into another epoch
                return there._seek(there.epoch.start)
        return here

    def _seek(self, target: int) -> Position:
        epoch, tick, cursors = self.epoch, self.tick, self.cursors
        start, number = max(jump for jump in [(0, 0), *epoch.history.jumps] if jump[0] <= target)
        if start > epoch.start or target < epoch.start:
            epoch = epoch.another(number, start)
        elif target < tick and epoch.since > epoch.start:
            epoch = epoch.another(epoch.number, epoch.start)
        if epoch is not self.epoch or target < tick:
            tick, cursors = epoch.start, epoch.first_cursors()
        while True:
            if epoch.indexed and epoch.end is not None and target >= epoch.end and epoch.since == epoch.start:
                epoch = _skip_whole_epochs(epoch, target)
                tick = max(tick, epoch.start)
            if target == tick == epoch.start:
                return self.at(epoch, tick, cursors)
            epoch, tick, cursors, ended = walk(Walked(epoch, tick, cursors), target, True)
            if not ended:
                return self.at(epoch, tick, cursors)
            if tick == epoch.start:
                step = epoch.history.step_at(target)
                raise ConfigError(f"Cannot seek to step {step}: the dataset gives no batches.")
            epoch = next_epoch(epoch, tick)
            cursors = epoch.first_cursors()


def next_epoch(epoch: Epoch, tick: int) -> Epoch:
    return epoch.another(epoch.jump[1] if epoch.jump and epoch.jump[0] == tick else epoch.number + 1, tick)


def _skip_whole_epochs(epoch: Epoch, target: int) -> Epoch:
    """Of the indexed epochs that end by `target` and before any change, the last. All of them are equally long."""
    assert epoch.end is not None
    length = epoch.end - epoch.start
    changes = [at for at, _ in chain(epoch.context.batches.phases, *epoch.context.weights.values())]
    unchanged = min([target, *(at - 1 for at in changes + epoch.history.stages() if at > epoch.start)]) - epoch.start
    skipped = length and max(0, unchanged // length - 1)
    return epoch.another(epoch.number + skipped, epoch.start + skipped * length) if skipped else epoch
