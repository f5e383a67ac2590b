"""A source's order for lanes that spend equal tokens, and not equal rows.

It is that of `SourceOrder`, but each pass is cut at the document nearest to each equal share of its tokens. So all
lanes end a pass together. Their ranges hold different numbers of rows, and must be read in order.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, lru_cache

import numpy as np

from plait.order.grouping import groups, offsets_of
from plait.order.hashing import Ints
from plait.order.shuffle import SourceOrder


class DealtOrder(SourceOrder):
    def __init__(
        self,
        bounds: Ints,
        files: Ints | None,
        lanes: int,
        window: int | None,
        key: int,
        tokens: Ints,
        lengths: Callable[[int], Ints],
    ) -> None:
        """The blocks have these `tokens`, and `lengths` reads those of one block's rows."""
        super().__init__(bounds, files, lanes, window, key)
        self._tokens, self._total, self._lengths = tokens, int(tokens.sum()), lengths
        self._starts = lru_cache(8 * lanes)(self._start_of)
        self._before = lru_cache(4)(self._tokens_before)

    def start(self, pass_: int, lane: int) -> int:
        if lane in (0, self._lanes) or not self._total:
            return super().start(pass_, lane)
        return self._starts(pass_ if self._shuffled else 0, lane)

    def _start_of(self, pass_: int, lane: int) -> int:
        share, before = lane * self._total // self._lanes, self._before(pass_)
        if self.pooled:
            return _nearest(before, share)
        order, rows_before, _ = self._blocks(pass_)
        turn = int(before.searchsorted(share, "right")) - 1
        within = offsets_of(self._lengths(int(order[turn])))
        return int(rows_before[turn]) + _nearest(within, share - int(before[turn]))

    def _tokens_before(self, pass_: int) -> Ints:
        """Those before each row of a pooled pass, or else before each of its blocks."""
        if not self.pooled:
            return offsets_of(self._tokens[self._blocks(pass_)[0]])
        return offsets_of(self._all_lengths[self._pool(pass_)] if self._shuffled else self._all_lengths)

    @cached_property
    def _all_lengths(self) -> Ints:
        return np.concatenate([self._lengths(block) for block in range(len(self._tokens))])

    def _pooled_rows(self, passes: Ints, positions: Ints) -> Ints:
        places, lanes = np.divmod(positions, self._lanes)
        for label, where in groups(passes * self._lanes + lanes):
            places[where] += self.start(*divmod(label, self._lanes))
        return super()._pooled_rows(passes, places) if self._shuffled else places


def _nearest(edges: Ints, share: int) -> int:
    """`share` lies before the last edge."""
    above = int(edges.searchsorted(share, "right"))
    return above if edges[above] - share < share - edges[above - 1] else above - 1
