"""The reader of steps that work on one group of rows at a time. A resume makes the group in hand again."""

from __future__ import annotations

from abc import abstractmethod

import numpy as np

from plait.order.hashing import Ints
from plait.rows.table import Rows
from plait.steps.protocol import Cursors, Marks, Reader, marks_of

GROUP_FIELDS = ("group", "used")  # a step's counters follow


class Grouped(Reader):
    def __init__(self, upstream: Reader, own: Ints) -> None:
        super().__init__(np.concatenate([own, upstream.cursor]))
        self.upstream = upstream
        self._group, self._resumed_at, self._counters = int(own[0]), int(own[1]), own[2:]

    @abstractmethod
    def next_group(self, number: int) -> tuple[Rows, Ints] | None:
        """Reads a group from `upstream`. Gives its rows, and [1 + rows, counters]: what each adds to the
        counters, led by what the group adds as a whole."""

    def more(self, wanted: int) -> tuple[Rows, Marks] | None:
        before = self.upstream.cursor
        group = self.next_group(self._group)
        if group is None:
            return None
        rows, counters = group[0], np.cumsum(group[1], axis=0)
        used, self._resumed_at = self._resumed_at, 0
        counters += self._counters - (counters[used] if used else 0)
        self._group, self._counters = self._group + 1, counters[-1]
        count = len(rows)
        own = [np.full(count, self._group - 1), np.arange(1, count + 1), counters[1:]]
        cursors = np.column_stack([*own, np.broadcast_to(before, (count, len(before)))])
        end = self.at_end()
        cursors = cursors.astype(np.result_type(cursors, end), copy=False)
        cursors[-1:] = end
        return rows.slice(used, count), marks_of(cursors[used:])

    def at_end(self) -> Cursors:
        return np.concatenate([[self._group, 0], self._counters, self.upstream.cursor])
