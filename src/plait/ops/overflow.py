"""How many of a document's tokens count, where those that do not fit a packed row are cut or dropped."""

from __future__ import annotations

from typing import BinaryIO, NamedTuple

import numpy as np

from plait.io import disk_cache
from plait.io.progress import progress
from plait.io.remote import REQUESTS
from plait.order.hashing import Ints
from plait.runtime.executor import parallel_map
from plait.sources.extent import Extent

_AT_ONCE = 1024  # blocks


class Overflow(NamedTuple):
    rule: str = "split"
    length: int = 0  # of a row

    def kept(self, lengths: Ints) -> Ints:
        if self.rule == "split":
            return lengths
        return np.where(lengths > self.length, self.length if self.rule == "truncate" else 0, lengths)

    def totals(self, extent: Extent, data: str) -> tuple[Ints, int]:
        """Each block's tokens, and how many documents are dropped.

        Unless all are split, that takes every length, so it is kept in the cache under the description of the `data`.
        """
        assert extent.tokens is not None
        if self.rule == "split":
            return extent.tokens, 0

        def counts(block: int) -> tuple[int, int]:
            lengths = extent.lengths(block)
            kept = self.kept(lengths)
            return int(kept.sum()), int(np.count_nonzero(lengths) - np.count_nonzero(kept))

        def write(file: BinaryIO) -> None:
            threads = REQUESTS if (extent.index or extent.source).remote else 1
            with progress(f"Counting the tokens of {extent.source.name}", len(extent.blocks)) as advance:
                for start in range(0, len(extent.blocks), _AT_ONCE):
                    blocks = extent.blocks[start : start + _AT_ONCE]
                    file.write(np.array(list(parallel_map(counts, blocks, threads)), "<i8").tobytes())
                    advance(len(blocks))

        path = disk_cache.path_of("index", "totals", data, self.length, self.rule)
        table = disk_cache.use(path, write, lambda path: np.fromfile(path, "<i8")).reshape(-1, 2)
        return table[:, 0].copy(), int(table[:, 1].sum())
