"""What an index tells of a pack in advance: its tokens, its rows and what it loses."""

from __future__ import annotations

import math
from collections import Counter
from typing import BinaryIO, NamedTuple

import numpy as np

from plait.core import Op
from plait.core.protocols import MOST_POSITIONS
from plait.errors import ConfigError
from plait.io import disk_cache
from plait.io.progress import progress
from plait.io.remote import REQUESTS
from plait.ops.pack.packer import Packer
from plait.ops.read import Read
from plait.ops.repeat import Repeat
from plait.order.hashing import Ints
from plait.runtime.executor import parallel_map

_AT_ONCE = 1024  # blocks


class Totals(NamedTuple):
    blocks: Ints  # the tokens that each block of the source gives
    tokens: int  # in a pass
    times: int | None  # the passes; None if endless
    rows: int | None  # that method="concat" makes of them all
    losses: Counter[str]  # of method="concat": in all passes, or in one if they are endless
    excluded: int  # tokens in a pass, which are not among the above


def totals_of(upstream: Op, packer: Packer) -> Totals:
    read, *ops = upstream.chain()
    assert isinstance(read, Read) and read.extent.tokens is not None
    blocks, dropped = (read.extent.tokens, 0) if packer.overflow == "split" else _after_overflow(read, packer)
    before = int(blocks.sum())
    blocks = read.without_excluded(blocks, packer.kept)
    tokens = int(blocks.sum())
    times = math.prod(op.times or 0 for op in ops if isinstance(op, Repeat)) or None
    lost = (times or 1) * (int(read.extent.tokens.sum()) - before)
    losses = Counter(dropped_documents=(times or 1) * dropped, dropped_tokens=lost)
    if times is None:
        return Totals(blocks, tokens, None, None, losses, before - tokens)
    if tokens * times > MOST_POSITIONS:
        raise ConfigError("These rows are repeated to more than 2**60 tokens. For ever, leave out repeat's count.")
    rows, rest = divmod(tokens * times, packer.length)
    padded = rest > 0 and packer.pad_id is not None
    losses.update({"padded_tokens": packer.length - rest} if padded else {"dropped_tokens": rest})
    return Totals(blocks, tokens, times, rows + padded, losses, before - tokens)


def _after_overflow(read: Read, packer: Packer) -> tuple[Ints, int]:
    """Each block's tokens, and how many documents are dropped. That takes every length, so it is kept in the cache."""
    extent = read.extent

    def counts(block: int) -> tuple[int, int]:
        lengths = extent.lengths(block)
        kept = packer.kept(lengths)
        return int(kept.sum()), int(np.count_nonzero(lengths) - np.count_nonzero(kept))

    def write(file: BinaryIO) -> None:
        threads = REQUESTS if (extent.index or extent.source).remote else 1
        with progress(f"Counting the tokens of {extent.source.name}", len(extent.blocks)) as advance:
            for start in range(0, len(extent.blocks), _AT_ONCE):
                blocks = extent.blocks[start : start + _AT_ONCE]
                file.write(np.array(list(parallel_map(counts, blocks, threads)), "<i8").tobytes())
                advance(len(blocks))

    path = disk_cache.path_of("index", "totals", read.data(), packer.length, packer.overflow)
    table = disk_cache.use(path, write, lambda path: np.fromfile(path, "<i8")).reshape(-1, 2)
    return table[:, 0].copy(), int(table[:, 1].sum())
