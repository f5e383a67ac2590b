"""Row-wise changes, joined so that they can be applied late and in one go."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from plait.rows import Rows
from plait.runtime.runtime import Runtime

Change = Callable[[Rows], Rows]

_PIECE_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Late:
    """What is still to be done to some rows. If they are references, the first change fetches them."""

    changes: tuple[Change, ...] = ()

    def then(self, change: Change) -> Late:
        if self.changes and isinstance(last := self.changes[-1], Changes):
            return Late((*self.changes[:-1], last.then(change)))
        return Late((*self.changes, change))

    def __call__(self, rows: Rows) -> Rows:
        for change in self.changes:
            rows = change(rows)
        return rows

    def without_threaded_tail(self) -> tuple[Late, Change | None]:
        """Takes off its last changes if they run on threads of their own. The next rows can be read meanwhile."""
        if self.changes and isinstance(last := self.changes[-1], Changes) and last.threads:
            return Late(self.changes[:-1]), last
        return self, None


class Changes:
    """Changes in a row, the first of which may make rows far larger, as decoding a picture does.

    Whoever asks for rows sees only their final size. So where a later change shrinks them again, as a resize does, a
    few rows at a time go through all the changes.

    `threads` is the most that any of the changes runs on. With none, it is the lanes that run side by side.
    """

    def __init__(self, changes: list[Change], runtime: Runtime, threads: int = 0) -> None:
        self._changes, self._runtime, self.threads = changes, runtime, threads
        self._fewest = 2 * max(1, threads)
        self._piece: int | None = self._fewest if len(changes) > 1 else None  # in rows; None for all at once

    def then(self, change: Change) -> Changes:
        more = change if isinstance(change, Changes) else Changes([change], self._runtime)
        return Changes(self._changes + more._changes, self._runtime, max(self.threads, more.threads))

    def __call__(self, rows: Rows) -> Rows:
        parts, start = [], 0
        while start < len(rows):
            stop = start + (self._piece or len(rows))
            parts.append(self._apply(rows.slice(start, stop)))
            start = stop
        return Rows.concat(parts)

    def _apply(self, rows: Rows) -> Rows:
        count, sizes = len(rows), [0]
        for change in self._changes:
            if len(rows):  # in an index, some of the changes are filters
                rows = change(rows)
                sizes.append(rows.nbytes)
        self._runtime.made_bytes += sizes[-1]
        fitting = min(count * _PIECE_BYTES // max(1, *sizes), 4 * (self._piece or count))
        self._piece = max(self._fewest, fitting) if max(sizes) > 2 * sizes[-1] else None
        return rows
