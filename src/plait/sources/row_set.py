"""A set of a source's rows, as ranges of their numbers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import numpy.typing as npt

from plait.order.grouping import offsets_of
from plait.order.hashing import Ints

Mask = npt.NDArray[np.bool_]


class RowSet:
    def __init__(self, ranges: Sequence[tuple[int, int]] | Ints = ()) -> None:
        """Takes (start, stop) pairs, in any order. They may overlap."""
        starts, stops = np.sort(np.array(ranges, np.int64).reshape(-1, 2), axis=0).T
        points = np.sort(np.concatenate([starts, stops]))
        inside = starts.searchsorted(points, "right") > stops.searchsorted(points, "right")
        self._edges: Ints = points[np.diff(inside, prepend=False)]  # a start, a stop, a start, and so on

    @staticmethod
    def union(sets: Iterable[RowSet]) -> RowSet:
        edges = [each._edges for each in sets]
        return RowSet(np.concatenate(edges)) if edges else NOTHING

    @staticmethod
    def parse(text: str) -> RowSet:
        return RowSet([(int(ends[0]), int(ends[-1]) + 1) for ends in (part.split("-") for part in text.split())])

    def __str__(self) -> str:
        """As a state holds it: "3 10-19"."""
        ranges = self.ranges().tolist()
        return " ".join(f"{start}-{stop - 1}" if stop > start + 1 else str(start) for start, stop in ranges)

    def __len__(self) -> int:
        return int((self._edges[1::2] - self._edges[::2]).sum())

    def __bool__(self) -> bool:
        return len(self._edges) > 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RowSet) and np.array_equal(self._edges, other._edges)

    def __hash__(self) -> int:
        return hash(self._edges.tobytes())

    def __sub__(self, other: RowSet) -> RowSet:
        points = np.sort(np.concatenate([self._edges, other._edges]))
        return RowSet(points[np.diff(self.holds(points) & ~other.holds(points), prepend=False)])

    def ranges(self) -> Ints:
        """Its (start, stop) pairs, in order."""
        return self._edges.reshape(-1, 2)

    def holds(self, rows: Ints) -> Mask:
        found: Mask = self._edges.searchsorted(rows, "right") % 2 == 1
        return found

    def count_in(self, starts: Ints, stops: Ints) -> Ints:
        """How many of its rows lie in each of these ranges."""
        return self._before(stops) - self._before(starts)

    def first(self) -> int:
        return int(self._edges[0])

    def _before(self, rows: Ints) -> Ints:
        passed, edges = self._edges.searchsorted(rows, "right"), np.append(0, self._edges)
        whole = offsets_of(self._edges[1::2] - self._edges[::2])[passed // 2]
        before: Ints = whole + passed % 2 * (rows - edges[passed])
        return before


NOTHING = RowSet()
