"""The unit of work for an index: send some blocks' rows through the steps, and write down their lengths."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

import numpy as np

from plait.core import Context, Op, RowWise
from plait.core.changes import Changes
from plait.errors import RowError
from plait.ops.fetcher import Fetcher
from plait.ops.filter import Filter
from plait.ops.read import Read
from plait.prepare.folder import Folder
from plait.prepare.splitting import task_rows
from plait.rows import Rows
from plait.runtime.runtime import Runtime
from plait.sources.index import DROPPED, UNMEASURED

_ROWS_AT_ONCE = 1000  # or one block, if that has more


class Task(NamedTuple):
    number: int
    blocks: range
    rows: int  # stored in them


def tasks_of(read: Read) -> list[Task]:
    starts, blocks, tasks = read.extent.starts, read.extent.blocks, list[Task]()
    while blocks:
        count = int(starts.searchsorted(starts[blocks.start] + task_rows(read, len(tasks)))) - blocks.start
        own, blocks = blocks[:count], blocks[count:]
        tasks.append(Task(len(tasks), own, int(starts[own.stop] - starts[own.start])))
    return tasks


def lengths_name(task: Task) -> str:
    return f"{task.number:05}.lengths"


class Measurer:
    """Runs one pipeline's tasks: on several threads here, or as a copy in a worker process."""

    def __init__(self, op: Op, work: Folder) -> None:
        self._op, self._work, self._lock = op, work, threading.Lock()
        self._open: tuple[Context, Fetcher, Changes] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Measurer, (self._op, self._work)

    def __call__(self, task: Task) -> int:
        with self._lock:
            context, fetcher, changes = self._open = self._open or self._bind()
        extent, lengths = fetcher.extent, np.full(task.rows, DROPPED, "<u4")
        blocks = [each for each in task.blocks if extent.kept_starts[each] < extent.kept_starts[each + 1]]
        count = max(1, _ROWS_AT_ONCE * len(task.blocks) // task.rows)
        held = []
        for first in range(0, len(blocks), count):
            held = fetcher.open(blocks[first : first + 2 * count])  # the next ones load meanwhile
            numbers = np.concatenate([extent.rows(each, fetcher.listing(each)) for each in blocks[first:][:count]])
            rows = changes(fetcher.rows(0 * numbers, numbers))
            if len(rows):
                lengths[rows.origins.row - extent.starts[task.blocks.start]] = _lengths(rows, context)
        del held
        self._work.write(lengths_name(task), lengths.tobytes())
        return task.rows

    def _bind(self) -> tuple[Context, Fetcher, Changes]:
        context = Context(Runtime())
        has_tokens = "input_ids" in (self._op.traits.columns or {})
        read, *ops = (self._op.project({"input_ids"}) if has_tokens else self._op).chain()
        assert isinstance(read, Read)
        changes = [each.change(context) for each in ops if isinstance(each, RowWise | Filter)]
        return context, read.fetcher(context), Changes([*changes, _only_tokens], context.runtime)

    def close(self) -> None:
        if self._open is not None:
            self._open[0].runtime.close()


def _only_tokens(rows: Rows) -> Rows:
    return Rows({name: column for name, column in rows.columns.items() if name == "input_ids"}, rows.origins)


def _lengths(rows: Rows, context: Context) -> Any:
    if (column := rows.columns.get("input_ids")) is None:
        return UNMEASURED
    lengths = column.lengths()
    for row in np.flatnonzero((lengths < 0) | (lengths >= UNMEASURED))[:1].tolist():
        with context.locate_errors(rows):
            what = (
                f"{lengths[row]:,} tokens" if lengths[row] > 0 else f"{column.slice(row, row + 1).to_list()[0]!r:.80}"
            )
            raise RowError(row, f"cannot index a row whose input_ids is {what}. Filter out or fix such rows.")
    return lengths
