"""Best-fit decreasing: which row each piece goes into."""

from __future__ import annotations

from bisect import bisect_left, insort

import numpy as np

from plait.order.hashing import Ints


def best_fit(sizes: Ints, length: int) -> Ints:
    """Longest first, each piece goes into the fullest row with room for it.

    A row is named by its earliest piece, so sorting by row keeps the pieces roughly in their order.
    """
    count = len(sizes)
    order = np.argsort(-sizes, kind="stable")
    rows: list[int] = []
    rooms: list[int] = []  # room * count + row, ascending: one integer compares faster than a pair
    opened = 0
    for need in (sizes[order] * count).tolist():
        at = bisect_left(rooms, need)
        if at < len(rooms):
            room = rooms.pop(at) - need
        else:
            room = length * count + opened - need
            opened += 1
        rows.append(room)
        insort(rooms, room)
    row_of = np.empty(count, np.int64)
    row_of[order] = np.array(rows, np.int64) % count
    earliest = np.full(opened, count)
    np.minimum.at(earliest, row_of, np.arange(count))
    return earliest[row_of]
