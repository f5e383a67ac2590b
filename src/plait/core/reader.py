"""Reading one lane in order. Every row is marked with the cursor that follows it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from plait.io.cancel import check_cancelled
from plait.order.hashing import Ints
from plait.rows import Rows
from plait.rows.table import NO_ROWS

Cursors = npt.NDArray[Any]  # [..., fields]: integers, and a string where an iterable keeps its own state
Marks = Callable[[Ints], Cursors]  # indices of rows in a read -> the cursor after each; made only on demand


class Reader(ABC):
    """One lane of a streaming op. An op implements `more` and `at_end`, and later ops call the rest."""

    def __init__(self, cursor: Cursors) -> None:
        self.cursor = cursor  # after the last row read
        self._rows, self._used = NO_ROWS, 0
        self._marks: Marks = marks_of(cursor[None][:0])
        self._ended = False

    @abstractmethod
    def more(self, wanted: int) -> tuple[Rows, Marks] | None:
        """The next rows, of any number but best about `wanted`; None at the end."""

    @abstractmethod
    def at_end(self) -> Cursors:
        """The cursor once `more` has ended, with whatever was dropped after the last row counted."""

    def peek(self, count: int) -> Rows:
        """The next rows, without moving on. Fewer than `count` only at the end."""
        parts = []
        missing = count - (len(self._rows) - self._used)
        while missing > 0 and not self._ended:
            check_cancelled()
            part = self.more(missing)
            self._ended = part is None
            if part is not None and len(part[0]):
                parts.append(part)
                missing -= len(part[0])
        if parts:
            if self._used < len(self._rows):
                parts.insert(0, self._buffered(len(self._rows)))
            self._used = 0
            self._rows, self._marks = parts[0] if len(parts) == 1 else _joined(parts)
        return self._rows.slice(self._used, self._used + count)

    def read(self, count: int) -> tuple[Rows, Marks]:
        self.peek(count)
        rows, marks = self._buffered(count)
        self._used += len(rows)
        if self._used == len(self._rows):
            self._rows, self._used = NO_ROWS, 0  # lets go of their blocks
        if len(rows) < count:
            self.cursor = self.at_end()
        elif count:
            self.cursor = marks(np.array([count - 1]))[0]
        return rows, marks

    def read_from(self, count: int) -> tuple[Rows, Marks]:
        """Like `read`, but its marks take a number of rows and not a row's index. 0 gives the cursor before them."""
        before = self.cursor
        rows, marks = self.read(count)
        if not len(rows):
            return rows, lambda counts: np.broadcast_to(before, (len(counts), len(before)))
        return rows, lambda counts: np.where(counts[:, None] > 0, marks(np.maximum(counts, 1) - 1), before)

    def _buffered(self, count: int) -> tuple[Rows, Marks]:
        marks, used = self._marks, self._used
        return self._rows.slice(used, used + count), (lambda rows: marks(rows + used)) if used else marks


class OpReader(Reader):
    """A reader that reads one other. Its cursor is `own`, a NamedTuple of integers, followed by the other's."""

    def __init__(self, upstream: Reader, own: Any) -> None:
        self.upstream, self.own = upstream, own  # `more` keeps `own` up to date
        super().__init__(self.at_end())

    def at_end(self) -> Cursors:
        return np.concatenate([self.own, self.upstream.cursor])


class Changed(Reader):
    """The rows of a reader, after a change that gives one row for each."""

    def __init__(self, upstream: Reader, change: Callable[[Rows], Rows]) -> None:
        super().__init__(upstream.cursor)
        self._upstream, self._change = upstream, change

    def more(self, wanted: int) -> tuple[Rows, Marks] | None:
        rows, marks = self._upstream.read(wanted)
        return (self._change(rows), marks) if len(rows) else None

    def at_end(self) -> Cursors:
        return self._upstream.cursor


def marks_of(cursors: Cursors) -> Marks:
    return lambda rows: cursors[rows]


def marks_with(own: Sequence[Ints], upstream: Cursors) -> Marks:
    """From an op's cursor in which each field has a value for each row, and the upstream cursor for each row."""
    return marks_of(np.column_stack([*own, upstream]))


def _joined(parts: Sequence[tuple[Rows, Marks]]) -> tuple[Rows, Marks]:
    cursors = np.concatenate([marks(np.arange(len(rows))) for rows, marks in parts])
    return Rows.concat([rows for rows, _ in parts]), marks_of(cursors)
