"""Making batches of rows by their costs and values, and sharing a batch out evenly."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from plait.order.grouping import ranges, sizes_of
from plait.order.hashing import Ints, permutation

Costs = npt.NDArray[Any]

_MOST_OPEN = 64  # batches of one bucket that are filled at a time


def by_cost(costs: Costs, rows_for: Callable[[float], int], key: int) -> tuple[Ints, Ints, Ints]:
    """Sorts rows into batches, each with as many as `rows_for` its largest cost, and shuffles those batches.

    Gives the rows of the full batches, the sizes of those, and the cheapest rows that are left over.
    """
    order, edges = np.argsort(-costs, kind="stable"), [0]
    while edges[-1] < len(order) and (stop := edges[-1] + rows_for(costs[order[edges[-1]]])) <= len(order):
        edges.append(stop)
    shuffled = permutation(key, len(edges) - 1)
    sizes = sizes_of(np.array(edges))[shuffled]
    return order[ranges(np.array(edges)[shuffled], sizes)], sizes, order[edges[-1] :]


class _Bucket:
    """Its batches are numbered as they are begun, and a set of them is the bits of an integer."""

    def __init__(self) -> None:
        self.batches: list[list[int]] = []
        self.open, self.count = 0, 0  # those that are not full, and their number
        self.holding: dict[int, int] = {}  # by value


class FirstFit:
    """Puts each row into the first batch of its bucket that has room, and none of its values."""

    def __init__(self, wanted: int) -> None:
        self.full: list[list[int]] = []  # in the order in which they filled up
        self.rows = 0  # that it has taken
        self._wanted, self._buckets = wanted, defaultdict[int, _Bucket](_Bucket)

    @property
    def is_done(self) -> bool:
        return len(self.full) == self._wanted

    def add(self, buckets: Iterable[int], sizes: Iterable[int], values: Iterable[Sequence[int]]) -> None:
        """Takes further rows, until the wanted number of batches are full. The value 0 clashes with nothing."""
        for row, (label, size, own) in enumerate(zip(buckets, sizes, values, strict=True), self.rows):
            bucket, self.rows = self._buckets[label], row + 1
            holding, free = bucket.holding, bucket.open
            for value in own:
                if value in holding:
                    free &= ~holding[value]
            if not free:
                if bucket.count == _MOST_OPEN:
                    continue
                free = 1 << len(bucket.batches)
                bucket.batches.append([])
                bucket.open, bucket.count = bucket.open | free, bucket.count + 1
            first = free & -free
            for value in own:
                if value:
                    holding[value] = holding.get(value, 0) | first
            (batch := bucket.batches[first.bit_length() - 1]).append(row)
            if len(batch) == size:
                bucket.open, bucket.count = bucket.open ^ first, bucket.count - 1
                self.full.append(batch)
                if self.is_done:
                    return

    def short(self) -> list[list[int]]:
        """The batches that are not full, the largest first."""
        numbered = ((bucket, *each) for bucket in self._buckets.values() for each in enumerate(bucket.batches))
        return sorted((batch for bucket, number, batch in numbered if bucket.open >> number & 1), key=len, reverse=True)


def balanced(costs: list[float], parts: int) -> list[int]:
    """An order of rows in which so many equal parts cost alike. So do runs of parts, and parts of a part."""
    groups = [_spread(members, costs) for members in _dealt(range(len(costs)), costs, parts)]
    while parts := parts // _least_factor(parts) if parts > 1 else 0:
        loads = [sum(map(costs.__getitem__, group)) for group in groups]
        groups = [[row for at in each for row in groups[at]] for each in _dealt(range(len(groups)), loads, parts)]
    return groups[0]


def _spread(rows: list[int], costs: list[float]) -> list[int]:
    if (parts := _least_factor(len(rows))) == len(rows):
        return rows
    return [row for members in _dealt(rows, costs, parts) for row in _spread(members, costs)]


def _dealt(items: Sequence[int], costs: list[float], parts: int) -> list[list[int]]:
    """The dearest first, each to the lightest part that has room."""
    room, heap = len(items) // parts, [(0.0, part) for part in range(parts)]
    members: list[list[int]] = [[] for _ in heap]
    for item in sorted(items, key=costs.__getitem__, reverse=True):
        load, part = heapq.heappop(heap)
        members[part].append(item)
        if len(members[part]) < room:
            heapq.heappush(heap, (load + costs[item], part))
    return members


def _least_factor(number: int) -> int:
    return next((factor for factor in range(2, math.isqrt(number) + 1) if number % factor == 0), number)
