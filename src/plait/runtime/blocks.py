"""Decoded blocks, shared by all who need them, decoded ahead of need, and held within a memory budget."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from plait.errors import whole_number
from plait.io import disk_cache, local
from plait.io.cancel import Cancelled
from plait.io.file import MIB
from plait.io.remote import REQUESTS
from plait.runtime.executor import Executor
from plait.runtime.machine import cores
from plait.sources.base import Source


class Block:
    """One block of a source. Its memory is released when the last reference to it goes."""

    __slots__ = (
        "__weakref__",
        "_asked",
        "_error",
        "_lock",
        "_pid",
        "_rows",
        "_size",
        "_store",
        "derived",
        "index",
        "source",
    )

    def __init__(self, store: BlockStore, source: Source, index: int) -> None:
        self._store, self.source, self.index = store, source, index
        self._rows: pa.RecordBatch | None = None
        self._error: Exception | None = None
        self._asked = False  # then reading ahead comes too late, and would only repeat a failure
        self._size = 0  # bytes counted against the budget
        self._lock, self._pid = threading.Lock(), os.getpid()
        self.derived: Any = None  # for the holder's own use

    def rows(self) -> pa.RecordBatch:
        """Waits for the rows, or decodes them here if nobody has begun to. Their buffers never move."""
        if self._rows is None:
            if self._pid != os.getpid():  # whichever thread held the lock did not survive the fork
                self._lock, self._pid = threading.Lock(), os.getpid()
            with self._lock:
                self._asked = True
                error, self._error = self._error, None  # a later call tries again
                if error:
                    raise error
                self._decode()
        return self._rows

    def _decode(self) -> None:
        if self._rows is None:
            rows = self.source.decode(self.index)
            if not (self.source.in_memory or self.source.is_mapped(self.index)):
                size = rows.get_total_buffer_size()
                if self._store._admit(size):
                    self._size = size
                else:
                    rows = _spill(rows)
            self._rows = rows

    def __del__(self) -> None:
        if self._size:
            self._store._released.append(self._size)  # no lock: the collector may run this anywhere


class BlockStore:
    """One for each loader. Safe to share over threads."""

    def __init__(self, memory: int | None = None) -> None:
        self.memory = _default_memory() if memory is None else whole_number("memory", memory, 0)
        self._blocks: weakref.WeakValueDictionary[tuple[int, int], Block] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        self._held = 0
        self._released: deque[int] = deque()
        self._local, self._remote = Executor(cores(), low_priority=True), Executor(REQUESTS // 2)
        self.spilled = 0  # blocks
        # Until glibc has freed a piece this large, it returns freed memory to the system only to fault it in again,
        # which halves the speed of parsing JSON.
        np.empty(16 * MIB, np.uint8)

    def open(self, source: Source, index: int) -> Block:
        """Returns at once. A block keeps its source alive, so the source's id cannot be reused meanwhile."""
        with self._lock:
            block = self._blocks.get((id(source), index))
            if block is not None:
                return block
            block = self._blocks[id(source), index] = Block(self, source, int(index))
        if not (source.in_memory or source.is_zero_copy(index) or self._local.cancelled):
            (self._remote if source.remote else self._local).submit(partial(_prefetch, weakref.ref(block)))
        return block

    def close(self) -> None:
        """Stops the threads. Blocks stay valid, and can still be decoded by whoever asks for their rows."""
        self._local.close()
        self._remote.close(wait=0.2)

    @property
    def held(self) -> int:
        """Bytes of decoded blocks in memory."""
        self._admit(0)
        return self._held

    def _admit(self, size: int) -> bool:
        with self._lock:
            while self._released:
                self._held -= self._released.popleft()
            fits = self._held + size <= self.memory or size < local.SMALLEST_MAP
            self._held += size if fits else 0
            self.spilled += not fits
            return fits


def _prefetch(reference: weakref.ref[Block]) -> None:
    block = reference()
    if block is not None and block._lock.acquire(blocking=False):
        try:
            if not (block._asked or block._store._local.cancelled):
                block._decode()
        except Exception as error:
            block._error = error
        except Cancelled:
            pass
        finally:
            block._lock.release()


def _spill(rows: pa.RecordBatch) -> pa.RecordBatch:
    with suppress(pa.ArrowInvalid), disk_cache.scratch() as path:  # Arrow cannot write types nested over 64 deep
        with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, rows.schema) as writer:
            writer.write_batch(rows)
        rows = pa.ipc.open_stream(local.mapped(path, 0, path.stat().st_size)).read_next_batch()
    return rows


def _default_memory() -> int:
    """A quarter of the machine's or container's memory, shared among its ranks."""
    total = 16 * 1024 * MIB
    with suppress(AttributeError, ValueError, OSError):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit in "memory.max", "memory/memory.limit_in_bytes":
        with suppress(ValueError, OSError):
            total = min(total, int(Path("/sys/fs/cgroup", limit).read_text()))
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return total // 4 // max(1, int(ranks) if ranks.isdecimal() else 1)
