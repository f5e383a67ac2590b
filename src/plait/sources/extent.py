"""A range of a source's rows, or of those that its index kept, as blocks."""

from __future__ import annotations

from functools import cached_property
from itertools import compress

import numpy as np
import pyarrow as pa

from plait.order.grouping import offsets_of, sizes_of
from plait.order.hashing import Ints
from plait.rows.buffers import offsets_in, to_arrow, to_numpy
from plait.runtime.blocks import BlockSource
from plait.sources.base import Source
from plait.sources.index import RowIndex
from plait.sources.row_set import RowSet


class Extent:
    """Block numbers are the source's. With an index, some blocks within the range may have no rows."""

    def __init__(self, source: Source, index: RowIndex | None, start: int, stop: int) -> None:
        self.source, self.index, self.start, self.stop = source, index, start, stop
        self.starts = offsets_of(source.block_rows)  # each block's first row
        self.kept_starts = offsets_of(index.block_rows) if index else self.starts  # the same among the kept rows
        first = int(self.kept_starts.searchsorted(start, "right")) - 1
        self.blocks = range(first, max(first, int(self.kept_starts.searchsorted(stop))))

    def bounds(self) -> Ints:
        """Where each of its blocks starts among the kept rows, and last where they end."""
        return np.clip(self.kept_starts[self.blocks.start : self.blocks.stop + 1], self.start, self.stop)

    @cached_property
    def tokens(self) -> Ints | None:
        """The tokens of each of its blocks, where they are known."""
        tokens = (self.index or self.source).block_tokens
        if tokens is None:
            return None
        tokens = tokens[self.blocks.start : self.blocks.stop]
        for block in {*self.blocks[:1], *self.blocks[-1:]}:
            if self.kept_starts[block] < self.start or self.kept_starts[block + 1] > self.stop:
                tokens = tokens.copy()
                tokens[block - self.blocks.start] = self.lengths(block).sum()
        return tokens

    @cached_property
    def measurements(self) -> BlockSource | None:
        """Blocks like those of an index, which list the rows and their lengths, wherever those are known."""
        return self.index or (None if self.source.block_tokens is None else _TokenLengths(self.source))

    def lengths(self, block: int) -> Ints:
        """The tokens of each of its rows in a block. It reads them now."""
        whole = to_numpy(self.index.load(block).column(1)) if self.index else self.source.lengths(block)
        return whole[self._part(block)]

    def rows(self, block: int, loaded: pa.RecordBatch) -> Ints:
        """Its rows in a block, as their numbers in the source. `loaded` is that block of the index, or else of the
        source."""
        within = to_numpy(loaded.column(0)) if self.index else np.arange(self.source.block_rows[block])
        rows: Ints = within[self._part(block)] + self.starts[block]
        return rows

    def lengths_in(self, block: int, loaded: pa.RecordBatch) -> Ints:
        """The tokens of each of those `rows`."""
        has_tokens = "input_ids" in loaded.schema.names
        whole = sizes_of(offsets_in(loaded.column("input_ids"))) if has_tokens else to_numpy(loaded.column(1))
        return whole[self._part(block)]

    def not_covered(self, blocks: list[int], excluded: RowSet) -> list[int]:
        """Those of these blocks that have rows which are not excluded."""
        if not excluded:
            return blocks
        starts, stops = self.starts[blocks], self.starts[1:][blocks]
        return list(compress(blocks, excluded.count_in(starts, stops) < stops - starts))

    def _part(self, block: int) -> slice:
        first = int(self.kept_starts[block])
        return slice(max(0, self.start - first), self.stop - first)


class _TokenLengths:
    """Stands for an index of token files, which know their documents' lengths."""

    in_memory = False

    def __init__(self, source: Source) -> None:
        self._source, self.name, self.block_rows, self.remote = source, source.name, source.block_rows, source.remote

    def load(self, block: int) -> pa.RecordBatch:
        lengths = self._source.lengths(block).astype(np.int64)
        return pa.RecordBatch.from_arrays([to_arrow(np.arange(len(lengths))), to_arrow(lengths)], ["row", "length"])

    def prepare_load(self, block: int) -> bool:
        return not self.remote

    def is_mapped(self, block: int) -> bool:
        return False
