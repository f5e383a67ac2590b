"""Blocks in memory: shared by all who need them, loaded ahead of need, and held within a budget.

They are kept through a seek or a load. A source that fits its window is decoded once for all epochs.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol

import pyarrow as pa

from plait.errors import warn
from plait.io import disk_cache, local
from plait.io.cancel import Cancelled, check_cancelled, current
from plait.io.remote import REQUESTS
from plait.order.hashing import Ints
from plait.runtime.executor import Executor
from plait.runtime.weak import WeakValues

_SMALL_SOURCES = 64 * 2**20  # bytes in all, of sources that are kept whole so that the next epoch finds them
_MOST_LINGERING = 8192  # blocks, since mapped ones are outside the budget
_LARGE_BLOCK = 16 * 2**20  # a smaller block is never warned of
_FEW_FILES, _WATCHING_SHARE = 64, 0.02  # more mapped files than that are looked at for this share of the time at most
_SEVERAL_FILES, _JUST_NOW = 8, 0.005  # the latter in seconds


class BlockSource(Protocol):
    """What the store needs of a source. `sources.base.Source` explains each."""

    name: str
    block_rows: Ints
    in_memory: bool
    remote: bool

    def load(self, block: int) -> pa.RecordBatch: ...
    def prepare_load(self, block: int) -> bool: ...
    def is_mapped(self, block: int) -> bool: ...


class Block:
    """One block of a source. Its memory is released when the last reference to it goes."""

    def __init__(self, store: BlockStore, source: BlockSource, index: int) -> None:
        self._store, self.source, self.index = store, source, index
        self._rows: pa.RecordBatch | None = None
        self._error: Exception | None = None
        self._asked = False  # after a reader has tried to load it, prefetching would only repeat a failure
        self._lock, self._pid = threading.Lock(), os.getpid()
        self.flats: Any = None  # each column as a `Flat`, which the first reader works out for all

    def rows(self) -> pa.RecordBatch:
        """Waits for the rows, or loads them here if nobody has begun to. Their buffers never move."""
        if self._rows is None:
            if self._pid != os.getpid():  # whichever thread held the lock did not survive the fork
                self._lock, self._pid = threading.Lock(), os.getpid()
            with self._lock:
                self._asked = True
                error, self._error = self._error, None  # a later call tries again
                if error:
                    raise error
                self._load()
        return self._rows

    def _load(self) -> None:
        if self._rows is None:
            with local.noting_maps() as files:
                rows = self.source.load(self.index)
            self._store._watch(self, files)
            takes_memory = not (self.source.in_memory or self.source.is_mapped(self.index))
            if takes_memory and not self._store._admit(self, rows.get_total_buffer_size()):
                rows = _spill(rows)
            self._rows = rows


class Holds:
    """Keeps alive what each lane of one source is using or will use soon.

    A seek or a load drops no hold. A lane that goes on in the same pass takes its old hold over. Each hold that is
    new pushes out one of the old, so that their number does not grow.
    """

    def __init__(self) -> None:
        self.current: dict[tuple[int, int], Any] = {}  # by pass and lane
        self._inherited: dict[tuple[int, int], Any] = {}

    def restart(self) -> None:
        self._inherited, self.current = self._inherited | self.current, {}

    def clear(self) -> None:
        self._inherited, self.current = {}, {}

    def pop(self, pass_: int, lane: int) -> Any:
        hold = self.current.pop((pass_, lane), None) or self._inherited.pop((pass_, lane), None)
        if hold is None:
            with suppress(KeyError):
                self._inherited.popitem()
            for key in list(self.current):  # a rank that shares a lane may never see the lane's last row
                if key[0] < pass_ - 1:
                    self.current.pop(key, None)
        return hold


class BlockStore:
    """A block stays while rows refer to it, or while it is in `holds` or `kept`. Safe to share over threads."""

    def __init__(self, memory: int, threads: int, parent: Executor | None = None) -> None:
        self.memory = memory
        self.holds: dict[Hashable, Holds] = defaultdict(Holds)  # by the source's place in the pipeline
        self.kept: set[Block] = set()  # until the end
        self._previous, self._lingering, self._restarts_left = set[Block](), set[Block](), 0  # see `linger`
        self._blocks = WeakValues[tuple[int, int], Block]()
        self._local, self._remote = Executor(threads, parent, low_priority=True), Executor(REQUESTS // 2, parent)
        self._lock = threading.RLock()
        self._held, self._sizes = 0, dict[weakref.ref[Block], int]()  # bytes counted against the budget
        self._released = deque[weakref.ref[Block]]()  # a block that is freed is put here, with no lock or Python code
        self._room_to_keep, self._is_small = min(_SMALL_SOURCES, memory // 4), dict[BlockSource, bool]()
        self._warned: set[BlockSource] = set()
        self._mapped = defaultdict[local.LocalFile, dict[tuple[int, int], weakref.ref[Block]]](dict)  # and their blocks
        self._look_after = self._looked = 0.0

    def open(self, source: BlockSource, index: int) -> Block:
        """Returns at once. A block keeps its source alive, so the source's id cannot be reused meanwhile."""
        with self._lock:
            block = self._blocks.get((id(source), index))
            if new := block is None:
                block = self._blocks[id(source), index] = Block(self, source, int(index))
            assert block is not None
            if self._restarts_left and len(self._lingering) < _MOST_LINGERING and self.held < self.memory // 2:
                self._lingering.add(block)
        if new and not source.prepare_load(index):
            with suppress(Cancelled):  # in a forked child, whoever asks for the rows loads them
                (self._remote if source.remote else self._local).submit(partial(_prefetch, weakref.ref(block)))
        return block

    @contextmanager
    def watching(self) -> Iterator[None]:
        """For code that reads rows of blocks. It raises before and after that if a mapped file has changed.

        A mapping shows whatever is written to its file, and reading past a new end would kill the process.
        """
        # A thread that reads ahead without a pause can meet a cut file at any moment, so a second look is no help.
        if current.scope is None or len(self._mapped) < _SEVERAL_FILES or time.monotonic() > self._looked + _JUST_NOW:
            self._look()
        try:
            yield
        except Exception:
            self._look()  # the change is then the likely cause
            raise
        self._look()

    @property
    def mapped_files(self) -> int:
        """How many files `watching` looks at."""
        return len(self._mapped)

    def _watch(self, block: Block, files: set[local.LocalFile]) -> None:
        with self._lock:
            for file in files:
                self._mapped[file][id(block.source), block.index] = weakref.ref(block)

    def _look(self) -> None:
        began = time.monotonic()
        if not self._mapped or began < self._look_after:
            return
        with self._lock:
            files = list(self._mapped)
            for file in files:  # one that has lost its last block is looked at once more
                blocks = self._mapped[file]
                while blocks and next(reversed(blocks.values()))() is None:
                    blocks.popitem()
                if not blocks:
                    del self._mapped[file]
        for file in files:
            file.check_mapping()
        self._looked = time.monotonic()
        if len(files) > _FEW_FILES:
            self._look_after = began + (self._looked - began) / _WATCHING_SHARE

    def linger(self) -> None:
        """Says that what was read ahead will be read again, and that this may well happen again soon.

        The blocks in use, and those opened from now on, stay through the coming restart and until the one after it.
        """
        with self._lock:
            self._previous = set()  # first, so that the blocks which only it kept are not taken for in use
            self._previous, self._lingering, self._restarts_left = set(self._blocks.values()), set(), 2

    def restart(self) -> None:
        for holds in list(self.holds.values()):
            holds.restart()
        self._restarts_left = max(0, self._restarts_left - 1)
        if not self._restarts_left:
            self._previous, self._lingering = set(), set()

    def clear(self) -> None:
        for holds in list(self.holds.values()):
            holds.clear()
        self.kept.clear()
        self._previous, self._lingering = set(), set()

    @property
    def held(self) -> int:
        """Bytes of blocks in memory."""
        with self._lock:
            while self._released:
                self._held -= self._sizes.pop(self._released.popleft())
            return self._held

    def _admit(self, block: Block, size: int) -> bool:
        """Counts a block that has just been loaded, if it fits the budget."""
        source = block.source
        with self._lock:
            fits = self.held + size <= self.memory or size < local.SMALLEST_MAP
            if fits:
                self._held += size
                self._sizes[weakref.ref(block, self._released.append)] = size
            if source not in self._is_small:
                whole = size * int(source.block_rows.sum()) // int(source.block_rows[block.index])
                self._is_small[source] = whole <= self._room_to_keep
            if fits and self._is_small[source] and size <= self._room_to_keep:
                self._room_to_keep -= size
                self.kept.add(block)
        if size > max(_LARGE_BLOCK, self.memory // 4) and source not in self._warned:
            self._warned.add(source)
            warn(
                f"One block of {source.name} decodes to {size:,} bytes. A block is decoded whole, so memory use can "
                f"go far past the budget of {self.memory:,}. A small file can do this, since Parquet stores a "
                "repeated value once. Write smaller row groups, or raise Loader(memory=).",
                stacklevel=1,
            )
        return fits


def _prefetch(reference: weakref.ref[Block]) -> None:
    check_cancelled()
    block = reference()
    if block is not None and block._lock.acquire(blocking=False):
        try:
            if not block._asked:
                block._load()
        except Exception as error:
            block._error = error
        finally:
            block._lock.release()


def _spill(rows: pa.RecordBatch) -> pa.RecordBatch:
    with suppress(pa.ArrowInvalid), disk_cache.scratch() as path:  # Arrow cannot write types nested over 64 deep
        with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, rows.schema) as writer:
            writer.write_batch(rows)
        rows = pa.ipc.open_stream(local.mapped(path, 0, path.stat().st_size)).read_next_batch()
    return rows
