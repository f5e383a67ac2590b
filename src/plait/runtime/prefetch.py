"""Running an iterator ahead of its consumer, on a thread."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, NamedTuple, TypeVar

from plait.io.cancel import Cancelled, CancelScope
from plait.runtime.executor import Executor

T = TypeVar("T")

_GROUP_DONE = object()


class _Raise(NamedTuple):
    error: BaseException


class Prefetcher(Executor, Generic[T]):
    """The items of `groups`, made up to `depth` groups ahead.

    Each item is passed on as soon as it is made, but the thread waits only between groups: waking a thread for
    each batch would cost more than the batch.
    """

    def __init__(self, groups: Iterator[Iterable[T]], depth: int, parent: CancelScope) -> None:
        self._queue: SimpleQueue[Any] = SimpleQueue()
        self._room: SimpleQueue[None] = SimpleQueue()  # a token for each group that may be made
        for _ in range(depth + 1):
            self._room.put(None)
        super().__init__(1, parent)
        self.submit(partial(self._fill, groups))

    def __iter__(self) -> Prefetcher[T]:
        return self

    def __next__(self) -> T:
        while (item := self._queue.get()) is _GROUP_DONE:
            self._room.put(None)
        if type(item) is _Raise:
            raise item.error
        return item  # type: ignore[no-any-return]

    def wake(self) -> None:
        self._room.put(None)
        self._queue.put(_Raise(Cancelled()))
        super().wake()

    def _fill(self, groups: Iterator[Iterable[T]]) -> None:
        try:
            while self._room.get() is None and not self.cancelled:
                for item in next(groups):
                    if self.cancelled:
                        return
                    self._queue.put(item)
                    del item
                self._queue.put(_GROUP_DONE)
        except BaseException as error:  # StopIteration too
            self._queue.put(_Raise(error))
