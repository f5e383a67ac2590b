"""Running an iterator ahead of its consumer, on a thread."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from plait.core.context import Stopped

T = TypeVar("T")

_RUN_DONE = object()


class _Raise:
    def __init__(self, error: BaseException) -> None:
        self.error = error


class Prefetcher(Generic[T]):
    """The items of `runs`, made up to `depth` runs ahead.

    Each item is passed on as soon as it is made, but the thread waits only between runs: waking a thread for
    each batch would cost more than the batch.
    """

    def __init__(self, runs: Iterator[Iterable[T]], depth: int, name: str) -> None:
        self._queue: SimpleQueue[Any] = SimpleQueue()
        self._room: SimpleQueue[None] = SimpleQueue()  # a token for each run that may be made
        self._stopping = False
        for _ in range(depth + 1):
            self._room.put(None)
        self._thread = threading.Thread(target=self._work, args=(runs,), name=name, daemon=True)
        self._thread.start()

    def __iter__(self) -> Prefetcher[T]:
        return self

    def __next__(self) -> T:
        while (item := self._queue.get()) is _RUN_DONE:
            self._room.put(None)
        if type(item) is _Raise:
            raise item.error
        return item  # type: ignore[no-any-return]

    def stop(self) -> None:
        self._stopping = True
        self._room.put(None)
        self._queue.put(_Raise(Stopped()))

    def join(self, seconds: float) -> None:
        if self._thread is not threading.current_thread():  # the collector may end a loader on any thread
            self._thread.join(seconds)

    def _work(self, runs: Iterator[Iterable[T]]) -> None:
        try:
            while self._room.get() is None and not self._stopping:
                for item in next(runs):
                    if self._stopping:
                        return
                    self._queue.put(item)
                    del item
                self._queue.put(_RUN_DONE)
        except BaseException as error:  # StopIteration too
            self._queue.put(_Raise(error))
