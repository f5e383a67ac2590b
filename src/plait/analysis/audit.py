"""Comparing an index with what the steps before it make of the rows today."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from plait.analysis.lengths import after_index
from plait.core import Context, Op
from plait.ops.filter import Filter
from plait.ops.index import Index
from plait.ops.read import Read
from plait.order.hashing import Ints
from plait.rows import Rows
from plait.sources.extent import Extent


def audited(lineage: list[Op]) -> list[Op]:
    """A lineage as it was before `index()`, filters and all, with an `Audit` in the place of each index."""
    index = next((op for op in lineage if isinstance(op, Index)), None)
    if index is None or index.made_from is None:
        return lineage
    read = lineage[0]
    assert isinstance(read, Read)
    return [*audited(index.made_from.chain()), Audit(index.made_from, Findings(read.extent)), *after_index(lineage)]


class Findings:
    """Those of one block at a time. Rows are known by their numbers in the source."""

    def __init__(self, extent: Extent) -> None:
        """`extent` has the rows that go on from the index, after any take and skip."""
        assert extent.index is not None
        self._extent, self._index = extent, extent.index
        self._stored: dict[int, int] = {}  # the rows that the index keeps, with their lengths
        self._seen: dict[int, int] = {}  # the same for the rows that have come by
        self._wanted: Ints = np.empty(0, np.int64)

    def start(self, block: int) -> None:
        extent, self._stored, self._seen, self._wanted = self._extent, {}, {}, self._wanted[:0]
        if self._index.block_rows[block]:
            loaded = self._index.load(block)
            rows, lengths = (np.asarray(column) for column in loaded.columns)
            self._stored = dict(zip((rows + extent.starts[block]).tolist(), lengths.tolist(), strict=True))
            self._wanted = extent.rows(block, loaded) if block in extent.blocks else self._wanted

    def see(self, rows: Rows) -> Ints:
        """Notes the rows, and gives those that go on."""
        ids, numbers = rows.columns.get("input_ids"), rows.origins.row
        lengths = np.zeros(len(rows), np.int64) if ids is None else ids.lengths().clip(0)
        self._seen.update(zip(numbers.tolist(), lengths.tolist(), strict=True))
        return np.flatnonzero(np.isin(numbers, self._wanted))

    def differences(self) -> Iterator[tuple[int, str]]:
        index = f"the index {self._index.name}"
        for row in self._stored.keys() | self._seen.keys():
            then, now = self._stored.get(row), self._seen.get(row)
            if now is None:
                yield row, f"a filter now drops this row, but {index} keeps it"
            elif then is None:
                yield row, f"the filters now keep this row, but {index} leaves it out"
            elif then != now and self._index.block_tokens is not None:
                yield row, f"the row has {now:,} tokens, but {index} says {then:,}"


@dataclass(frozen=True, eq=False)
class Audit(Filter):
    test: Findings

    def __post_init__(self) -> None:
        """There are no arguments to check."""

    def describe(self) -> str:
        return "index"

    def explain(self) -> str:
        return self.describe()

    def kept(self, rows: Rows, context: Context) -> Ints:
        return self.test.see(rows)
