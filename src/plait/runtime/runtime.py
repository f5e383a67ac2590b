"""The runtime: all that a loader keeps through epochs, seeks and loads."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np

from plait.runtime.blocks import BlockStore
from plait.runtime.executor import Executor
from plait.runtime.machine import rank_share
from plait.runtime.threads import ThreadPool

if TYPE_CHECKING:
    from plait.runtime.workers import WorkerPool

T = TypeVar("T")


class Runtime:
    """Threads and processes start when they are first needed. Once closed, or in a forked child, it is of no use."""

    def __init__(self, memory: int | None = None, world_size: int = 1) -> None:
        """`memory` is the budget for decoded blocks: by default, a quarter of the rank's share."""
        share = rank_share(world_size)
        self.cores, self.world_size, self._pid = share.cores, world_size, os.getpid()
        self.executor = Executor(0)  # the parent of every executor that works for this runtime
        self.blocks = BlockStore(share.memory // 4 if memory is None else memory, share.cores, self.executor)
        self.user_code = threading.Lock()  # users' functions run one call at a time, whichever lane makes the call
        self._pools: dict[int, ThreadPool] = {}
        self.made_bytes = 0  # by functions and decoders, so far. It only sizes chunks, so it needs no lock.
        self._remembered: dict[Hashable, tuple[object, object]] = {}
        # Until glibc has freed a piece this large, it returns freed memory to the system only to fault it in again,
        # which halves the speed of parsing JSON.
        np.empty(16 * 2**20, np.uint8)

    @cached_property
    def workers(self) -> WorkerPool:
        from plait.runtime.workers import WorkerPool  # which would slow `import plait`

        return WorkerPool()

    def threads(self, count: int) -> ThreadPool:
        """All the ops and lanes that ask for so many threads share them."""
        return self._pools.get(count) or self._pools.setdefault(count, ThreadPool(count, self.executor))

    def remembered(self, name: Hashable, identity: object, make: Callable[[], T]) -> T:
        """What an earlier binding made under this name, if it was made from the same things."""
        found = self._remembered.get(name)
        if found is None or found[0] != identity:
            found = self._remembered[name] = identity, make()
        return cast(T, found[1])

    @property
    def closed(self) -> bool:
        return self.executor.cancelled

    def restart(self) -> None:
        """Says that reading is about to start at another place. Blocks and workers are kept."""
        self.user_code = threading.Lock()  # a thread that was left behind in a user's function holds the old one
        pools, self._pools = self._pools, {}  # or is in one of these, and so is not waited for
        for pool in list(pools.values()):
            pool.close(wait=0)
        self.blocks.restart()
        if "workers" in vars(self):
            self.workers.restart()

    def close(self) -> None:
        if self._pid == os.getpid():  # a forked child leaves its parent's workers and locks alone
            self.executor.close()
            if "workers" in vars(self):
                self.workers.close()
            self.blocks.clear()
            self._remembered.clear()
