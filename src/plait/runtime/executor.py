"""The threads of plait. They are daemons, which unlike those of `concurrent.futures` never delay a script's exit."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from operator import length_hint
from typing import TypeVar

from plait.io.cancel import Cancelled, CancelScope, check_cancelled, current

T = TypeVar("T")
R = TypeVar("R")

_IDLE_SECONDS = 2.0
# Freeing a Thread runs a callback in `threading`, which would swallow a Ctrl-C on the main thread. So one that ends is
# kept here, until a later one pushes it out.
_ended = deque[threading.Thread](maxlen=256)


class Executor(CancelScope):
    """Runs tasks in the order given, on threads that start when there is work and end when there is none.

    It is closed with its `parent`. The threads of a `low_priority` one give way to the training loop.
    """

    def __init__(self, threads: int, parent: CancelScope | None = None, low_priority: bool = False) -> None:
        self._limit, self._low_priority = threads, low_priority
        self._tasks: deque[Callable[[], object]] = deque()
        self._condition = threading.Condition()
        self._threads: set[threading.Thread] = set()
        self._idle = 0
        super().__init__(parent or _process)

    def submit(self, task: Callable[[], object]) -> None:
        """The task must catch its own errors. It runs even if it is cancelled meanwhile, so that it can say so."""
        if self.cancelled:  # asked without the lock, which a thread that did not survive a fork may hold
            raise Cancelled
        with self._condition:
            self._tasks.append(task)
            self._condition.notify()
            if len(self._tasks) > self._idle and len(self._threads) < self._limit:
                thread = threading.Thread(target=self._work, name="plait", daemon=True)
                thread.start()
                self._threads.add(thread)

    def future(self, task: Callable[[], R]) -> Future[R]:
        """Like `submit`, for a task whose result or error is waited for."""
        future = Future[R]()

        def run() -> None:
            try:
                check_cancelled()
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)

        self.submit(run)
        return future

    def close(self, wait: float = 1.0) -> None:
        """Cancels its tasks. A thread still busy after `wait` seconds, say in a user's function, is left behind."""
        if self.cancelled:
            return
        threads: set[threading.Thread] = set()
        for scope in self.cancel():
            if isinstance(scope, Executor):
                scope.wake()
                threads |= scope._threads
        deadline = time.monotonic() + wait
        for thread in threads - {threading.current_thread()}:  # the garbage collector may close it on any thread
            thread.join(max(0, deadline - time.monotonic()))

    def wake(self) -> None:
        """Makes its threads notice that it is cancelled."""
        with self._condition:
            self._condition.notify_all()

    def _work(self) -> None:
        current.scope = self
        if self._low_priority and sys.platform == "linux":  # elsewhere it would apply to the whole process
            with suppress(OSError):
                os.nice(5)
        while True:
            with self._condition:
                self._idle += 1
                self._condition.wait_for(lambda: self._tasks or self.cancelled, _IDLE_SECONDS)
                self._idle -= 1
                if not self._tasks:
                    self._threads.discard(threading.current_thread())
                    _ended.append(threading.current_thread())
                    return
                task = self._tasks.popleft()
            with suppress(Cancelled):
                task()
            del task


def parallel_map(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Like `map`. The error raised is that of the first item that fails, whichever fails soonest.

    The threads start on the first items while an iterator still makes the rest.
    """
    if min(length_hint(items, threads), threads) < 2:
        yield from map(function, items)
        return
    with closing(Executor(threads, current.scope)) as executor:
        futures = deque(executor.future(partial(function, item)) for item in items)
        while futures:
            yield futures.popleft().result()


def _replace_root() -> Executor:
    """Gives the old one. Loaders then start new runtimes under the new one."""
    global _process
    old, _process, current.scope = _process, Executor(0, CancelScope(None)), None
    return old


_process = Executor(0, CancelScope(None))  # the parent of all other executors
# A daemon thread that returns from C++ into a dying interpreter aborts the process.
atexit.register(lambda: _replace_root().close())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _replace_root().cancel())  # the child has none of their threads
