"""Moving cursors through an epoch without serving its rows. Over measured sources that reads none."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from plait.core import Cursors, Reader, SourcePath
from plait.loader.epoch import Epoch
from plait.runtime.executor import parallel_map
from plait.sources.row_set import RowSet

# Lanes are read in ever longer stretches, until one takes this long or holds this much.
_MOST_SECONDS, _MOST_BYTES, _MOST_ROWS = 0.05, 32 * 2**20, 2**16


class Walked(NamedTuple):
    epoch: Epoch  # in the stage that was reached
    tick: int
    cursors: Cursors
    ended: bool = False  # the epoch's data ran out, at this tick


def walk(start: Walked, target: int, stop_before_stage: bool, advance: Callable[[int], object] = int) -> Walked:
    """Goes through an epoch's stages up to the tick `target`. `advance` is told of the ticks that are passed.

    `stop_before_stage` stops before a stage that begins at the target, and counts an epoch that has no batch there as
    ended.
    """
    here = before = start
    while (next_stage := here.epoch.next_stage) is not None and next_stage <= target:
        before = _within_stage(here, next_stage, False, advance)
        if before.ended:
            return before
        here = _in_next_stage(before)
    here = _within_stage(here, target, stop_before_stage, advance)
    if stop_before_stage and not here.ended and here.epoch.since == target > here.epoch.start:
        return before
    return here


def _within_stage(start: Walked, target: int, needs_batch: bool, advance: Callable[[int], object]) -> Walked:
    epoch, tick, cursors, _ = start
    if epoch.indexed:
        if epoch.end is None or target + needs_batch <= epoch.end:
            return start._replace(tick=target)
        return Walked(epoch, epoch.end, cursors, True)
    needs_batch = needs_batch and not epoch.pipeline.traits.endless
    if tick == target and not needs_batch:
        return start
    epoch.runtime.restart()
    batches, lanes = epoch.context.batches, epoch.context.lanes
    readers = [epoch.dry.open(lane, 0, cursor) for lane, cursor in zip(epoch.lanes, cursors, strict=True)]
    offset, stop, count = batches.position(tick) // lanes, batches.position(target) // lanes, 1
    while offset < stop:
        began, asked = time.perf_counter(), min(count, stop - offset)
        passed = list(parallel_map(partial(_pass_over, asked), readers, epoch.reading_threads))
        cursors, got = np.stack([cursor for cursor, _, _ in passed]), passed[0][1]
        advance(batches.step_at((offset + got) * lanes) - batches.step_at(offset * lanes))
        offset += got
        if got < asked:  # only a pipeline of one lane ever ends
            (last,), (rest,) = batches.locate(np.array([offset]))
            end = int(last) + bool(rest and not epoch.context.drop_last)
            return Walked(epoch, end, cursors, end < target + needs_batch)
        if time.perf_counter() - began < _MOST_SECONDS and max(size for _, _, size in passed) < _MOST_BYTES:
            count = min(2 * count, _MOST_ROWS)
    fewest = batches.size(target) if epoch.context.drop_last else 1
    return Walked(epoch, target, cursors, needs_batch and len(readers[0].peek(fewest)) < fewest)


def _pass_over(count: int, reader: Reader) -> tuple[Cursors, int, int]:
    """The cursor after the last of the rows, how many there were, and their bytes."""
    rows, marks = reader.read_from(count)
    return marks(np.array([len(rows)]))[0], len(rows), rows.nbytes


def _in_next_stage(here: Walked) -> Walked:
    epoch, tick, cursors, _ = here
    excluded = {
        chain.path: RowSet.parse(rows) for chain in epoch.history.chains for at, rows in chain.excluded if at == tick
    }
    if excluded and not epoch.indexed:  # opening the readers makes them let go of those rows
        stream = epoch.bind_dry(newly_excluded=excluded)
        cursors = np.array([stream.open(lane, 0, each).cursor for lane, each in zip(epoch.lanes, cursors, strict=True)])
    following = replace(epoch, history=epoch.history.with_fields(epoch.fields), since=tick)
    return Walked(following, tick, laid_out(following, tick, epoch.lanes, cursors.tolist()))


def laid_out(epoch: Epoch, tick: int, lanes: Sequence[int], given: Sequence[Sequence[Any]]) -> Cursors:
    """Some lanes' cursors for the epoch's binding, from ones with the fields that its history lists."""
    saved = {key: index for index, key in enumerate(_numbered(epoch.history.cursor_fields()))}
    keys = _numbered([(field.path, field.name) for field in epoch.fields])
    cursors = []
    for lane, old in zip(lanes, given, strict=True):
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
