"""Measuring all rows of a source, in tasks that ranks share and that outlive a kill, and writing their index."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from plait.errors import ConfigError
from plait.io.cancel import check_cancelled
from plait.io.progress import progress
from plait.io.remote import REQUESTS
from plait.ops.chat import ApplyChat
from plait.ops.tokenize import Tokenize
from plait.prepare.build import Engine
from plait.prepare.folder import Folder
from plait.prepare.gauge import Gauge
from plait.prepare.samples import steady
from plait.prepare.splitting import cut
from plait.runtime.executor import parallel_map
from plait.sources.index import FORMAT, Footer, Records, write_index

if TYPE_CHECKING:
    from filelock import BaseFileLock

NAME = "_index"
_TASKS, _MOST_ROWS = 128, 65_536  # a source is cut into about so many tasks, or more if it is large
_FEW_ROWS, _FEW_BYTES = 256, 2**18  # a task is not cut smaller than both of these
_AT_ONCE = 256  # tasks whose records are read back together
_POLL_SECONDS = 0.02


class Task(NamedTuple):
    name: str  # of the file with its records
    start: int  # with `stop`, a range of the source's rows
    stop: int


@dataclass(frozen=True)
class Measurer:
    """Runs tasks: on several threads here, or as a copy in a worker process."""

    gauge: Gauge
    work: Folder

    def __call__(self, task: Task) -> int:
        extent, records = self.gauge.extent, self.gauge.dropped(task.stop - task.start)
        first, last = extent.starts.searchsorted([task.start, task.stop - 1], "right") - 1
        rows = np.concatenate([self.gauge.rows_in(block) for block in range(first, last + 1)])
        if len(rows := rows[(rows >= task.start) & (rows < task.stop)]):
            # A random op may change so few rows, such as the longest, that no sample has one.
            records[rows - task.start] = steady(self.gauge, rows, 2 if self.gauge.draws else 1)
        self.work.make()  # the cache may have been cleared meanwhile
        self.work.write(task.name, records.tobytes())
        return len(records)


class Build:
    """The tasks of one index. Their files are named by `digest`, so that none is taken for another pipeline's."""

    def __init__(self, gauge: Gauge, work: Folder, digest: str) -> None:
        self._gauge, self._work, self._measurer = gauge, work, Measurer(gauge, work)
        self._tasks = [Task(f"{digest}-{start}-{stop}.records", start, stop) for start, stop in pairwise(_cuts(gauge))]
        self._title = f"Indexing {gauge.read.source.name}"
        # Users' functions run one call at a time, and decoders have threads of their own.
        waits = gauge.read.source.remote or any(isinstance(op, Tokenize | ApplyChat) for op in gauge.ops_run)
        self._threads = gauge.context.runtime.cores + 1 if waits else 1

    def share(self, locked: Callable[[], AbstractContextManager[bool]]) -> None:
        """Does whichever tasks are free, until all are finished. A task is claimed by a lock, which a kill releases.

        `locked` holds the lock of the whole index, and yields whether that is still to be written. Claims are made
        under it, so none comes after the work folder has been cleared up.
        """
        with locked() as unfinished:
            todo, one_thread = deque(self._missing() if unfinished else []), threading.Lock()

        def claim() -> tuple[Task, BaseFileLock] | None:
            with one_thread, locked() as unfinished:
                if not unfinished:
                    todo.clear()
                for _ in range(len(todo)):
                    task = todo.popleft()
                    if (lock := self._work.try_lock(f".{task.name}.lock")) is None:
                        todo.append(task)
                    elif self._is_finished(task):
                        lock.release()
                        advance(task.stop - task.start)
                    else:
                        return task, lock
            return None

        def work(_: int) -> None:
            while todo:
                check_cancelled()
                if (claimed := claim()) is None:
                    time.sleep(_POLL_SECONDS if todo else 0)
                    continue
                try:
                    advance(self._measurer(claimed[0]))
                finally:
                    claimed[1].release()

        with progress(self._title, _rows(todo)) as advance:
            list(parallel_map(work, range(self._threads), self._threads))

    def finish(self, folder: Folder, facts: dict[str, str], engine: Engine | None) -> None:
        """Does the tasks that are left, and writes the file NAME. Hold the lock of the whole index."""
        gauge, blocks = self._gauge, self._gauge.extent.blocks
        if missing := self._missing():
            with progress(self._title, _rows(missing)) as advance:
                for rows in (engine or partial(parallel_map, threads=self._threads))(self._measurer, missing):
                    advance(rows)
        footer = Footer(
            FORMAT, facts, blocks.start, len(blocks), _rows(self._tasks), 0, gauge.has_lengths, gauge.columns
        )
        with folder.writing(NAME) as draft, open(draft, "wb") as out:
            write_index(out, self._blocks(), footer, _rows_given(gauge))

    def _size(self, task: Task) -> int:
        return (task.stop - task.start) * self._gauge.dtype.itemsize

    def _missing(self) -> list[Task]:
        entries = self._work.entries()
        return [task for task in self._tasks if getattr(entries.get(task.name), "size", None) != self._size(task)]

    def _is_finished(self, task: Task) -> bool:
        return len(self._work.read(task.name) or b"") == self._size(task)

    def _blocks(self) -> Iterator[Records]:
        """Each block's records, from the tasks' files."""
        extent, work = self._gauge.extent, self._work
        sizes, held = deque(extent.source.block_rows[extent.blocks].tolist()), self._gauge.dropped(0)
        for first in range(0, len(self._tasks), _AT_ONCE):
            some = self._tasks[first : first + _AT_ONCE]
            files = parallel_map(work.read, [task.name for task in some], REQUESTS if work.is_remote else 1)
            for task, data in zip(some, files, strict=True):
                if data is None or len(data) != self._size(task):
                    raise ConfigError(
                        f"{work.path}/{task.name} is missing, although a worker has written it. Give index() a "
                        "path that every worker can write to."
                    )
                held = np.concatenate([held, np.frombuffer(data, held.dtype)])
                while sizes and len(held) >= sizes[0]:
                    block, held = np.split(held, [sizes.popleft()])
                    yield block


def _cuts(gauge: Gauge) -> list[int]:
    """Where each task starts, and last where they end."""
    starts, blocks = gauge.extent.starts, gauge.extent.blocks
    if not blocks:
        return []
    start, end = starts[[blocks.start, blocks.stop]].tolist()
    fewest = min(_FEW_ROWS, 1 + _FEW_BYTES // max(1, gauge.read.source.row_bytes))
    rows = min(_MOST_ROWS, max(fewest, (end - start) // _TASKS))
    return cut(start, end, starts, lambda _: rows)


def _rows(tasks: Iterable[Task]) -> int:
    return sum(task.stop - task.start for task in tasks)


def _rows_given(gauge: Gauge) -> int:
    """How many rows come to the filters, with those that an earlier index has filtered out."""
    read, extent, sizes = gauge.read, gauge.extent, np.diff(gauge.extent.bounds())
    edges = extent.starts[extent.blocks.start : extent.blocks.stop + 1]
    for index in np.flatnonzero(gauge.passed_over.count_in(edges[:-1], edges[1:])).tolist():
        sizes[index] = len(gauge.rows_in(extent.blocks[index]))
    return int(sizes.sum()) + gauge.op.all_losses()["filtered_rows"] - read.losses().get("filtered_rows", 0)
