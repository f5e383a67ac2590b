"""Daemon threads, which unlike those of `concurrent.futures` never keep a finished script waiting."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

CORES = min(16, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
REQUESTS = 64  # in flight to remote storage
IDLE_SECONDS = 2.0

_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


class Pool:
    """Runs tasks in the order given, on threads that start when there is work and end when there is none."""

    def __init__(self, size: int, low_priority: bool = False) -> None:
        """`low_priority` threads give way to the process's others when cores are short."""
        self._size, self._low_priority, self.closed = size, low_priority, False
        self._tasks: deque[Callable[[], object]] = deque()
        self._reset()
        _pools.add(self)

    def _reset(self) -> None:
        self._wake = threading.Condition(threading.Lock())
        self._threads: set[threading.Thread] = set()
        self._idle = 0

    def submit(self, task: Callable[[], object]) -> None:
        with self._wake:
            if self.closed:
                return
            self._tasks.append(task)
            self._wake.notify()
            if len(self._tasks) > self._idle and len(self._threads) < self._size:
                thread = threading.Thread(target=self._work, name="plait-read", daemon=True)
                self._threads.add(thread)
                thread.start()

    def close(self, wait: float = 1.0) -> None:
        """Drops the tasks not yet started, and gives the others `wait` seconds."""
        with self._wake:
            self.closed = True
            self._tasks.clear()
            self._wake.notify_all()
            threads = self._threads - {threading.current_thread()}
        deadline = time.monotonic() + wait
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _work(self) -> None:
        _worker.pool = self
        if self._low_priority and sys.platform == "linux":  # elsewhere it would apply to the whole process
            with suppress(OSError):
                os.nice(5)
        while True:
            with self._wake:
                self._idle += 1
                self._wake.wait_for(lambda: self._tasks or self.closed, IDLE_SECONDS)
                self._idle -= 1
                if not self._tasks:
                    self._threads.discard(threading.current_thread())
                    return
                task = self._tasks.popleft()
            task()
            del task


_worker = threading.local()


class Abandoned(BaseException):
    """Nobody waits for this thread's task any more."""


def checkpoint() -> None:
    """Call it between the steps of a long task: it ends the task if its pool has been closed."""
    if (pool := getattr(_worker, "pool", None)) and pool.closed:
        raise Abandoned


def thread_map(function: Callable[[T], R], items: Sequence[T], threads: int) -> Iterator[R]:
    """Like `map`. The error raised is that of the first item that fails, whichever fails soonest."""
    if min(len(items), threads) < 2:
        yield from map(function, items)
        return

    def run(future: Future[R], item: T) -> None:
        try:
            future.set_result(function(item))
        except BaseException as error:
            future.set_exception(error)

    pool, futures = Pool(threads), deque(Future[R]() for _ in items)
    try:
        for future, item in zip(futures, items, strict=True):
            pool.submit(partial(run, future, item))
        while futures:
            yield futures.popleft().result()
    finally:
        pool.close()


@atexit.register
def _close_all() -> None:
    # A daemon thread that returns from C++ into a dying interpreter aborts the process.
    pools = list(_pools)
    for pool in pools:
        pool.closed = True
    for pool in pools:
        pool.close()


def _forget_threads() -> None:
    for pool in _pools:
        pool._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
