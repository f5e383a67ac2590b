"""Looking up what has been measured of any row, by its origin."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt

from plait.core import Context, SourcePath
from plait.ops.read import Read
from plait.order.grouping import groups
from plait.order.hashing import Ints
from plait.rows import Origins, Rows

Values = dict[str, npt.NDArray[Any]]

# The names of measures. Each column of `distinct` is a KEY with a number after it, and holds hashes.
COST, WEIGHT, SHAPE, KEY = "cost", "weight", "shape", "key"

_BLOCKS_KEPT = 4096


class SourceMeasures:
    def __init__(
        self,
        read: Read,
        columns: Mapping[str, str],
        of_block: Callable[[int], tuple[Ints, Values]],
        check: Callable[[Rows, Values], None] | None = None,
    ) -> None:
        """`columns` has the user's name for each measure. `of_block` gives a block's kept rows and all rows' values.

        `check` raises RowError for a served row that is not as it was measured, where that can happen.
        """
        self.read, self.columns, self.of_block, self.check = read, columns, lru_cache(_BLOCKS_KEPT)(of_block), check

    def blocks(self, step: int = 1) -> Iterator[tuple[Ints, Values]]:
        """Block by block, the rows that can be served, by their numbers in the source, and their values."""
        extent = self.read.extent
        for block in extent.blocks[::step]:
            kept, values = self.of_block(block)
            kept = kept[~self.read.excluded.holds(kept + extent.starts[block])]
            yield kept + extent.starts[block], {name: each[kept] for name, each in values.items()}


class Measures:
    def __init__(self, sources: Mapping[SourcePath, SourceMeasures]) -> None:
        self.sources = sources
        self.names = sorted({name for each in sources.values() for name in each.columns})

    def check(self, rows: Rows, context: Context) -> None:
        """Of rows that are about to be served."""
        for number, places in groups(rows.origins.source) if any(each.check for each in self.sources.values()) else ():
            if check := self.sources[context.sources[number][0]].check:
                own = rows.take(places[~rows.origins.replaced[places].astype(bool)])
                with context.locate_errors(own):
                    check(own, self.of(own.origins, context))

    def of(self, origins: Origins, context: Context) -> Values:
        """A measure that a row's source lacks is 0."""
        origins = origins.firsts()
        found = {name: np.zeros(len(origins), float if name in (COST, WEIGHT) else np.uint64) for name in self.names}
        for number, places in groups(origins.source) if len(origins) and found else ():
            source, rows = self.sources[context.sources[number][0]], origins.row[places]
            starts = source.read.extent.starts
            for block, at in groups(starts.searchsorted(rows, "right") - 1):
                for name, values in source.of_block(block)[1].items():
                    found[name][places[at]] = values[rows[at] - starts[block]]
        return found
