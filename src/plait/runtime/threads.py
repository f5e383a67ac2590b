"""Threads for many short calls that release the GIL, such as decoding a picture."""

from __future__ import annotations

from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

from plait.io.cancel import Cancelled, CancelScope, current
from plait.runtime.executor import Executor

R = TypeVar("R")


class ThreadPool(Executor):
    """Unlike those of `parallel_map`, its threads outlast a call, and all callers share them."""

    def map(self, function: Callable[[int], R], count: int) -> list[R]:
        """`function(index)` for each index below `count`. The error raised is that of the first that fails."""
        results: list[Any] = [None] * count
        errors: dict[int, BaseException] = {}
        indices, scope, done = iter(range(count)), CancelScope(current.scope), SimpleQueue[None]()

        def work() -> None:
            # An index that has been taken is always finished, so no failure before the first known one is missed.
            while not errors and (index := next(indices, None)) is not None:
                try:
                    if scope.cancelled or self.cancelled:
                        raise Cancelled
                    results[index] = function(index)
                except BaseException as error:
                    errors[index] = error
            done.put(None)

        threads = range(min(count, self._limit))
        try:
            for _ in threads:
                self.submit(work)
            for _ in threads:
                done.get()
        finally:
            scope.cancel()  # after Ctrl-C
        if errors:
            raise errors[min(errors)]
        return results
