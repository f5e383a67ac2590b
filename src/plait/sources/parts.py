"""The index of one part of a partition. It stores nothing: all the parts share one index, or need none."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from plait.order.hashing import Ints
from plait.sources.extent import Extent
from plait.sources.index import DROPPED, LENGTH, UNMEASURED, Records, RowIndex

KEY = "part"  # the shared index's column. It has a hash of each row's value, and 0 in a dropped row.


class Whole(NamedTuple):
    """What the parts of one partition share."""

    extent: Extent  # of the rows that were given, with any index that they had
    has_lengths: bool  # the extent knows the tokens that the rows have here
    keys: RowIndex | None  # None if each block lies in one part

    def lengths(self, block: int) -> Ints:
        """Those of all the block's rows, as an index's main column has them."""
        extent = self.extent
        lengths = np.full(extent.source.block_rows[block], DROPPED)
        rows = extent.rows(block, extent.index and extent.index.load(block)) - extent.starts[block]
        lengths[rows] = extent.lengths(block) if self.has_lengths else UNMEASURED
        return lengths


class Spread(NamedTuple):
    """Where one part's rows lie."""

    blocks: Ints  # those that have any
    rows: Ints  # in each of them
    tokens: Ints
    fingerprint: str  # of this part alone, so that a state outlasts a change to the others


class PartIndex(RowIndex):
    def __init__(self, whole: Whole, key: int, spread: Spread, filtered_rows: int) -> None:
        self.whole, self._key, self._spread, self._dtype = whole, key, spread, np.dtype([(LENGTH, "<u4")])
        self.source, earlier = whole.extent.source, whole.extent.index
        self.name = (whole.keys or earlier or self.source).name
        self.remote = earlier.remote if earlier else whole.has_lengths and self.source.remote
        self.fingerprint, self.filtered_rows = spread.fingerprint, filtered_rows
        self.rows, self.stored_rows = int(spread.rows.sum()), int(self.source.block_rows[spread.blocks].sum())

    # These two are made when a part is first used, since they have a number for each block of the whole source.
    @cached_property
    def block_rows(self) -> Ints:  # type: ignore[override]
        return self._by_block(self._spread.rows)

    @cached_property
    def block_tokens(self) -> Ints | None:  # type: ignore[override]
        return self._by_block(self._spread.tokens) if self.whole.has_lengths else None

    def _by_block(self, values: Ints) -> Ints:
        dense = np.zeros(len(self.source.block_rows), np.int64)
        dense[self._spread.blocks] = values
        return dense

    def records(self, block: int) -> Records:
        if not self.block_rows[block]:
            return np.full(self.source.block_rows[block], DROPPED, self._dtype)
        lengths = self.whole.lengths(block)
        if self.whole.keys:
            lengths[self.whole.keys.records(block)[KEY] != self._key] = DROPPED
        return lengths.astype(self._dtype)
