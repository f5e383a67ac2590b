"""The reader of steps that work on one group of rows at a time. A resume makes the group in hand again."""

from __future__ import annotations

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from plait.core.protocols import Cursors, Marks, Reader, marks_of
from plait.order.grouping import ranges
from plait.order.hashing import Ints
from plait.rows.table import Rows

GROUP_FIELDS = ("group", "used")  # a step's counters follow


class Groups(NamedTuple):
    rows: Rows
    sizes: Ints  # of each group, in `rows`
    inputs: Ints  # where each group starts among the upstream rows, and last where they end
    group_counts: Ints  # [groups, counters]: what each group as a whole adds to the counters
    row_counts: Ints  # [rows, counters]


class Grouped(Reader):
    def __init__(self, upstream: Reader, own: Ints) -> None:
        super().__init__(np.concatenate([own, upstream.cursor]))
        self.upstream = upstream
        self._group, self._resumed_at, self._counters = int(own[0]), int(own[1]), own[2:]

    @abstractmethod
    def next_groups(self, first: int, wanted: int) -> Groups | None:
        """Whole groups from number `first` on, with about `wanted` rows. It only peeks at `upstream`."""

    def more(self, wanted: int) -> tuple[Rows, Marks] | None:
        used, self._resumed_at = self._resumed_at, 0
        groups = self.next_groups(self._group, used + wanted)
        _, marks = self.upstream.read_from(1 if groups is None else int(groups.inputs[-1]))
        if groups is None:
            return None
        sizes = groups.sizes
        group, within = np.arange(len(sizes)).repeat(sizes), ranges(np.ones_like(sizes), sizes)
        ends_group = within == sizes[group]
        done = group + ends_group
        counters = groups.group_counts.cumsum(axis=0)[group] + groups.row_counts.cumsum(axis=0)
        before = self._counters - (counters[used - 1] if used else 0)
        cursors = [self._group + done, within * ~ends_group, before + counters, marks(groups.inputs[done])]
        self._group += len(sizes)
        self._counters = before + groups.group_counts.sum(axis=0) + groups.row_counts.sum(axis=0)
        return groups.rows.slice(used, len(groups.rows)), marks_of(np.column_stack(cursors)[used:])

    def at_end(self) -> Cursors:
        return np.concatenate([[self._group, 0], self._counters, self.upstream.cursor])
