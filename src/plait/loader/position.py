"""Where a rank stands in a run, and moving it: to another epoch, to a step, or to a saved state."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from plait.core import Cursors, SourcePath, losses_between
from plait.errors import ConfigError, StateError
from plait.loader.chunks import EpochEnd, read_chunks
from plait.loader.epoch import Epoch
from plait.loader.state import State
from plait.loader.stats import Passes, Served, fastest_passes_in, passes_before, passes_in


class Position(NamedTuple):
    """All that changes as batches are handed over. The loader replaces it whole, so that another thread never sees
    half of a change, and a move that fails leaves the loader as it was."""

    epoch: Epoch
    step: int
    cursors: Cursors  # [this rank's lanes, fields]
    served: Served
    earlier_passes: Passes  # over each source, in the epochs before this one

    def state(self) -> dict[str, Any]:
        epoch = self.epoch
        lanes = (0, []) if epoch.indexed else (epoch.lanes.start, self.cursors.tolist())
        return epoch.writer.write(self.step, epoch.number, epoch.start, *lanes)

    def passes(self) -> Passes:
        return self._with_earlier(passes_in(self.epoch, self.step, self.cursors))

    def fastest_passes(self) -> Passes:
        return self._with_earlier(fastest_passes_in(self.epoch, self.cursors))

    def _with_earlier(self, now: Passes) -> Passes:
        return {path: passes + self.earlier_passes.get(path, 0.0) for path, passes in now.items()}

    def in_epoch(self, number: int) -> Position:
        """The start of the epoch that `set_epoch` asks for."""
        history = self.epoch.history.with_jump(self.step, number)
        epoch = replace(self.epoch, history=history, number=number, start=self.step)
        return Position(epoch, self.step, epoch.first_cursors(), self.served, self.passes())

    def in_next_epoch(self, end: EpochEnd | None) -> Position:
        """Without an `end`, the epoch is being left where `set_epoch` once left it."""
        here = self
        if end is not None:
            lost = losses_between(self.epoch.fields, self.cursors, end.cursors)
            lost["last_batch_rows"] += end.dropped_rows
            here = self._replace(cursors=end.cursors, served=self.served._replace(before=self.served.before + lost))
        epoch = _next_epoch(self.epoch, self.step)
        return Position(epoch, self.step, epoch.first_cursors(), here.served, here.passes())

    def at(self, epoch: Epoch, step: int, cursors: Cursors) -> Position:
        """After a seek or a load."""
        passes = self.earlier_passes if epoch.start == self.epoch.start else passes_before(epoch)
        return Position(epoch, step, cursors, self.served, passes)

    def seek(self, target: int) -> Position:
        epoch, step, cursors = self.epoch, self.step, self.cursors
        start, number = max(jump for jump in [(0, 0), *epoch.history.jumps] if jump[0] <= target)
        if start > epoch.start or target < epoch.start:
            epoch = replace(epoch, number=number, start=start)
        if epoch is not self.epoch or target < step:
            step, cursors = epoch.start, epoch.first_cursors()
        while True:
            if epoch.indexed:
                ended = epoch.end is not None and target >= epoch.end
                epoch, step = _skip_whole_epochs(epoch, target) if ended else (epoch, target)
            else:
                step, cursors, ended = _read_to(epoch, step, cursors, target)
            if not ended or target == step == epoch.start:
                return self.at(epoch, step, cursors)
            if step == epoch.start:
                raise ConfigError(f"Cannot seek to step {target}: the dataset gives no batches.")
            epoch = _next_epoch(epoch, step)
            cursors = epoch.first_cursors()


def _next_epoch(epoch: Epoch, step: int) -> Epoch:
    number = epoch.jump[1] if epoch.jump and epoch.jump[0] == step else epoch.number + 1
    return replace(epoch, number=number, start=step)


def _skip_whole_epochs(epoch: Epoch, target: int) -> tuple[Epoch, int]:
    """Skips the indexed epochs that end by `target` and before any change, since all of them are equally long.

    Gives the last of them, and its end.
    """
    assert epoch.end is not None
    length = epoch.end - epoch.start
    changes = [at for at, _ in chain(epoch.context.batches.phases, *epoch.context.weights.values())]
    unchanged = min([target, *(at - 1 for at in changes if at > epoch.start)]) - epoch.start
    if skipped := length and max(0, unchanged // length - 1):
        epoch = replace(epoch, number=epoch.number + skipped, start=epoch.start + skipped * length)
    return epoch, epoch.start + length


def _read_to(epoch: Epoch, step: int, cursors: Cursors, target: int) -> tuple[int, Cursors, bool]:
    """The step reached, its cursors, and whether the epoch ends there."""
    epoch.runtime.restart()
    # Reading one step more shows whether a finite epoch has a batch at the target.
    stop = target if epoch.pipeline.traits.endless else target + 1
    for chunk in read_chunks(epoch, step, cursors, stop, handed=None, threaded=True):
        if isinstance(chunk, EpochEnd):
            return step, cursors, True
        first, steps = chunk.metadata.first_step, len(chunk.metadata.parts)
        step = min(target, first + steps)
        cursors = chunk.metadata.cursors[step - first]
        if first + steps > target:
            break
    return step, cursors, False


def saved_cursors(state: State, epoch: Epoch) -> Cursors:
    """A state's cursors for this rank's lanes, laid out for a pipeline whose sources may have changed."""
    saved = {key: index for index, key in enumerate(_numbered(state.history.cursor_fields()))}
    keys = _numbered([(field.path, field.name) for field in epoch.fields])
    held = range(state.first_lane, state.first_lane + len(state.cursors))
    if saved and (missing := [lane for lane in epoch.lanes if lane not in held]):
        raise StateError(
            f"This state holds lanes {held[0]} to {held[-1]} of {state.history.lanes}, and this rank needs {missing} "
            "too. Pass the list of all ranks' states."
        )
    cursors = []
    for lane in epoch.lanes:
        values: dict[tuple[SourcePath, str, int], Any] = {}
        for key, field in zip(keys, epoch.fields, strict=True):
            if key in saved:
                values[key] = state.cursors[lane - held[0]][saved[key]]
            elif field.name != "offset":  # of a new source
                values[key] = 0
            elif field.share is None:  # the pipeline was indexed until now, and needed no cursor
                values[key] = epoch.context.batches.position(state.step) // epoch.context.lanes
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
