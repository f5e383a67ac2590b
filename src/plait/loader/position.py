"""Where a rank stands in a run, and moving it: to another epoch, to a step, or to a saved state."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from plait.core import Cursors, RowWise, SourcePath, losses_between
from plait.errors import ConfigError, StateError
from plait.loader.chunk_sizer import ChunkSizer
from plait.loader.chunks import EpochEnd, read_chunks
from plait.loader.epoch import Epoch
from plait.loader.state import State
from plait.loader.stats import Passes, Served, fastest_passes_in, passes_before, passes_in
from plait.ops.mix import Mix
from plait.order.mixer import NEVER
from plait.sources.row_set import RowSet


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
        lanes = (0, []) if epoch.indexed else (epoch.lanes.start, self.cursors.tolist())
        return epoch.writer.write(self.step, epoch.number, epoch.start, *lanes)

    def passes(self) -> Passes:
        return self._with_earlier(passes_in(self.epoch, self.tick, self.cursors))

    def fastest_passes(self) -> Passes:
        return self._with_earlier(fastest_passes_in(self.epoch, self.cursors))

    def _with_earlier(self, now: Passes) -> Passes:
        return {path: passes + self.earlier_passes.get(path, 0.0) for path, passes in now.items()}

    def onward(self) -> tuple[Position, bool]:
        """Where reading goes on, and whether that is the start of the next epoch."""
        epoch, tick, cursors = self.epoch, self.tick, self.cursors
        jump = epoch.jump[0] if epoch.jump else NEVER
        epoch, tick, cursors, ended = _walk(epoch, tick, cursors, min(epoch.history.after_skip(tick), jump), False)
        here = self._replace(epoch=epoch, tick=tick, cursors=cursors)
        return (here.in_next_epoch(None), True) if ended or tick == jump else (here, False)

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
        epoch = _next_epoch(self.epoch, self.tick)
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
            epoch, tick, cursors, ended = _walk(epoch, tick, cursors, target, True)
            if not ended:
                return self.at(epoch, tick, cursors)
            if tick == epoch.start:
                step = epoch.history.step_at(target)
                raise ConfigError(f"Cannot seek to step {step}: the dataset gives no batches.")
            epoch = _next_epoch(epoch, tick)
            cursors = epoch.first_cursors()


def _next_epoch(epoch: Epoch, tick: int) -> Epoch:
    return epoch.another(epoch.jump[1] if epoch.jump and epoch.jump[0] == tick else epoch.number + 1, tick)


def _skip_whole_epochs(epoch: Epoch, target: int) -> Epoch:
    """Of the indexed epochs that end by `target` and before any change, the last. All of them are equally long."""
    assert epoch.end is not None
    length = epoch.end - epoch.start
    changes = [at for at, _ in chain(epoch.context.batches.phases, *epoch.context.weights.values())]
    unchanged = min([target, *(at - 1 for at in changes + epoch.history.stages() if at > epoch.start)]) - epoch.start
    skipped = length and max(0, unchanged // length - 1)
    return epoch.another(epoch.number + skipped, epoch.start + skipped * length) if skipped else epoch


def _walk(
    epoch: Epoch, tick: int, cursors: Cursors, target: int, stop_before_stage: bool
) -> tuple[Epoch, int, Cursors, bool]:
    """Goes through an epoch's stages up to `target`. The last of what it gives says that the epoch ended on the way.

    `stop_before_stage` stops before a stage that begins at the target, and counts an epoch that has no batch there
    as ended.
    """
    before = epoch, cursors
    while epoch.next_stage is not None and epoch.next_stage <= target:
        tick, cursors, ended = _go_to(epoch, tick, cursors, epoch.next_stage, False)
        if ended:
            return epoch, tick, cursors, True
        before = epoch, cursors
        epoch, cursors = _in_next_stage(epoch, cursors)
    tick, cursors, ended = _go_to(epoch, tick, cursors, target, stop_before_stage)
    if stop_before_stage and not ended and epoch.since == target > epoch.start:
        epoch, cursors = before
    return epoch, tick, cursors, ended


def _go_to(epoch: Epoch, tick: int, cursors: Cursors, target: int, needs_batch: bool) -> tuple[int, Cursors, bool]:
    """Within one stage: the tick reached, its cursors, and whether the epoch ends there."""
    # Reading one step more shows whether a finite epoch has a batch at the target.
    stop = target + (needs_batch and not (epoch.pipeline.traits.endless and not epoch.indexed))
    if epoch.indexed:
        return (target, cursors, False) if epoch.end is None or stop <= epoch.end else (epoch.end, cursors, True)
    if stop == tick:
        return tick, cursors, False
    epoch.runtime.restart()
    for chunk in read_chunks(epoch, tick, cursors, stop, ChunkSizer(epoch), threaded=True, serving=False):
        if isinstance(chunk, EpochEnd):
            return tick, cursors, True
        first, steps = chunk.metadata.first_tick, len(chunk.metadata.parts)
        tick = min(target, first + steps)
        cursors = chunk.metadata.cursors[tick - first]
        if first + steps >= stop:
            break
    return tick, cursors, False


def _in_next_stage(epoch: Epoch, cursors: Cursors) -> tuple[Epoch, Cursors]:
    tick, history = epoch.next_stage, epoch.history
    assert tick is not None
    newly_excluded = {
        chain.path: RowSet.parse(rows) for chain in history.chains for at, rows in chain.excluded if at == tick
    }
    if newly_excluded and not epoch.indexed:  # opening the readers makes them let go of those rows
        context = replace(epoch.context, newly_excluded=newly_excluded, sources=[])
        stream = epoch.pipeline.bind(context).stream(context)
        cursors = np.array([stream.open(lane, 0, each).cursor for lane, each in zip(epoch.lanes, cursors, strict=True)])
    following = replace(epoch, history=history.with_fields(epoch.fields), since=tick)
    return following, _laid_out(following, tick, cursors.tolist())


def saved_cursors(state: State, epoch: Epoch) -> Cursors:
    if not state.history.fields:
        return _laid_out(epoch, state.tick, [[]] * len(epoch.lanes))
    if missing := [lane for lane in epoch.lanes if lane not in state.lanes]:
        raise StateError(
            f"This state holds {len(state.lanes)} of {state.history.lanes} lanes, and this rank needs {missing} "
            "too. Pass the list of all ranks' states."
        )
    return _laid_out(epoch, state.tick, [state.lanes[lane] for lane in epoch.lanes])


def has_run_out(epoch: Epoch, tick: int, cursors: Cursors) -> bool:
    """Whether a streaming mix has served its short last batch, and would now ask a retired source for more."""
    first, *rest = epoch.pipeline.chain()
    counts_rows = isinstance(first, Mix) and not epoch.indexed and all(isinstance(each, RowWise) for each in rest)
    offset = epoch.context.batches.position(tick) // epoch.context.lanes
    return counts_rows and bool(epoch.context.retired) and int(cursors[0, 0]) < offset


def _laid_out(epoch: Epoch, tick: int, given: Sequence[Sequence[Any]]) -> Cursors:
    """This rank's cursors for the epoch's binding, from some with the fields that its history lists."""
    saved = {key: index for index, key in enumerate(_numbered(epoch.history.cursor_fields()))}
    keys = _numbered([(field.path, field.name) for field in epoch.fields])
    cursors = []
    for lane, old in zip(epoch.lanes, given, strict=True):
        values: dict[tuple[SourcePath, str, int], Any] = {}
        for key, field in zip(keys, epoch.fields, strict=True):
            if key in saved:
                values[key] = old[saved[key]]
            elif field.name != "offset":  # of a new source
                values[key] = 0
            elif field.share is None:  # the pipeline was indexed until now, and needed no cursor
                values[key] = epoch.context.batches.position(tick) // epoch.context.lanes
            else:
                values[key] = field.share(lane, values[field.path[:-1], "offset", 0])
        cursors.append(list(values.values()))
    return np.array(cursors, object if any(isinstance(value, str) for row in cursors for value in row) else np.int64)


def _numbered(fields: Sequence[tuple[SourcePath, str]]) -> list[tuple[SourcePath, str, int]]:
    """Tells apart the fields of, say, two filters in one chain."""
    seen: Counter[tuple[SourcePath, str]] = Counter()
    numbered = []
    for field in fields:
        numbered.append((*field, seen[field]))
        seen[field] += 1
    return numbered
