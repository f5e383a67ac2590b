"""Which rows are served when their turn comes. The arithmetic is part of a pool's state format."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from plait.order.hashing import Ints, hashes, key_of, permutation
from plait.rows import Rows
from plait.tools.pool.prompts import MOST_AT_ONCE, Prompts

Weights = npt.NDArray[np.float32]


class Place(NamedTuple):
    pass_: int
    turns: int  # the rows that have had their turn in that pass


class Serving(NamedTuple):
    pass_: int
    row: int


class Draw:
    """The next rows that are served from a place on, and the place after them."""

    def __init__(self, prompts: Prompts, weights: Weights, seed: int, place: Place, wanted: int) -> None:
        self.served, self.place = list[Serving](), place
        self._prompts, self._weights, self._seed, self._left = prompts, weights, seed, wanted
        self._held: list[Rows] = []  # references, which keep their blocks in memory until the rows are fetched
        self._walk()
        while self._left:
            if not _is_sparse(weights, self._left):
                self.place = Place(self.place.pass_ + 1, 0)
                self._walk()
                continue
            for rows in _served_by_pass(self._key("waits"), weights, self._left):
                self.place = Place(self.place.pass_ + 1, 0)
                if len(rows) >= self._left:  # the next draw goes on within this pass
                    self._walk(rows)
                else:
                    self._serve(rows[permutation(self._key("order"), len(rows))] if prompts.shuffled else rows)

    def _walk(self, chosen: Ints | None = None) -> None:
        """Gives the rows their turns, until the pass ends or enough are served. Without `chosen`, each draws a lot."""
        size, key = self._left, self._key("lots")
        while self._left and self.place.turns < len(self._prompts):
            reader, size = self._prompts.reader(*self.place), min(2 * size, MOST_AT_ONCE)
            rows = self._prompts.numbers(coming := reader.peek(size))
            assert len(rows), "every pass comes to every row"
            is_served = _uniform(key, rows) < self._weights[rows] if chosen is None else np.isin(rows, chosen)
            at = np.flatnonzero(is_served)[: self._left]
            self._serve(rows[at])
            self._held.append(coming.take(at))
            turns = len(rows) if self._left else int(at[-1]) + 1
            reader.read(turns)
            self.place = Place(self.place.pass_, self.place.turns + turns)

    def _serve(self, rows: Ints) -> None:
        self.served += [Serving(self.place.pass_, row) for row in rows.tolist()]
        self._left -= len(rows)

    def _key(self, purpose: str) -> int:
        return key_of(self._seed, "pool", purpose, self.place.pass_)


def _uniform(key: int, counters: Ints) -> npt.NDArray[np.float64]:
    """A number between 0 and 1 for each counter, and never one of these two."""
    return ((hashes(key, counters) >> 12) + 0.5) / 2**52


def _is_sparse(weights: Weights, wanted: int) -> bool:
    """Whether it would take more than one pass to serve so many rows, with most of the turns in vain."""
    return float(weights.sum(dtype=np.float64)) < min(wanted, len(weights) / 4)


def _served_by_pass(key: int, weights: Weights, wanted: int) -> Iterator[Ints]:
    """The rows that each coming pass serves, until there are `wanted`. Passes that serve none are left out.

    The passes that a row waits have a geometric distribution. Drawing that number gives the same chances as a draw at
    every turn, and takes the same time however small the weights are.
    """

    def waits(draw: int, rows: Ints) -> npt.NDArray[np.float64]:
        with np.errstate(divide="ignore"):  # a weight of 1 waits for no pass
            return np.floor(np.log(_uniform(key_of(key, draw), rows)) / np.log1p(-weights[rows].astype(np.float64)))

    live = np.flatnonzero(weights)
    due, last = waits(0, live), min(wanted, len(live)) - 1
    soon = due <= np.partition(due, last)[last]  # the turns of these rows are enough, so no other's can come
    heap: list[tuple[float, int]] = sorted(zip(due[soon].tolist(), live[soon].tolist(), strict=True))
    for draw in count(1):
        now, served = heap[0][0], []
        while heap and heap[0][0] == now:
            served.append(heapq.heappop(heap)[1])
        yield (rows := np.array(served))
        if (wanted := wanted - len(rows)) <= 0:
            return
        for entry in zip((now + 1 + waits(draw, rows)).tolist(), served, strict=True):
            heapq.heappush(heap, entry)
