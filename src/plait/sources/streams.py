"""Blocks that can only be had one after another, as in a compressed file, read without the cache."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from plait.io.cancel import check_cancelled
from plait.order.hashing import Ints

T = TypeVar("T")


@dataclass(eq=False)
class _Stream:
    run: range
    items: Iterator[Any]
    next: int  # the block that `items` gives next
    passed: dict[int, Any] = field(default_factory=dict)  # blocks that it went over, and that may yet be asked for


class Streams:
    """A lane asks for its blocks roughly in order, so a stream that stays open serves it in one sweep.

    Any other order is slower, since a run is then begun anew, but gives the same blocks.
    """

    def __init__(self, starts: Ints, window_rows: int, lanes: int) -> None:
        """`starts` has each block's first row. A lane shuffles `window_rows` at a time."""
        self._starts, self._window_rows = starts, window_rows
        self._most = 2 * lanes + 2  # a lane may be at the end of one run and the start of the next
        self._idle: list[_Stream] = []  # least recently used first
        self._expected: set[int] = set()
        self._lock, self._run_locks = threading.Lock(), dict[range, threading.Lock]()

    def expect(self, block: int) -> None:
        self._expected.add(block)

    def take(self, block: int, run: range, begin: Callable[[], Iterator[T]]) -> T:
        """One of the blocks of a `run`, which `begin` gives in order."""
        with self._run_locks.setdefault(run, threading.Lock()):
            stream = self._nearest(block, run) or _Stream(run, begin(), run.start)
            reach, sound = self._starts[block] - self._window_rows, True
            try:
                while block not in stream.passed:
                    check_cancelled()
                    sound = False  # an iterator that has raised gives no more
                    stream.passed[stream.next], sound = next(stream.items), True
                    stream.next += 1
                    for each in [each for each in stream.passed if self._starts[each + 1] <= reach]:
                        if each not in self._expected:
                            del stream.passed[each]
                self._expected.discard(block)
                return cast(T, stream.passed.pop(block))
            finally:
                if sound and (stream.passed or stream.next < run.stop):
                    with self._lock:
                        self._idle = [*self._idle, stream][-self._most :]

    def _nearest(self, block: int, run: range) -> _Stream | None:
        with self._lock:
            usable = [each for each in self._idle if each.run == run and (each.next <= block or block in each.passed)]
            if stream := max(usable, key=lambda each: each.next, default=None):
                self._idle.remove(stream)
            return stream
