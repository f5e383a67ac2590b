"""How a token file's rows form blocks. This decides the shuffle, so it can never change."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from plait.io.file import KIB, MIB
from plait.order.hashing import Ints


def rows_per_block(rows: int, size: int) -> int:
    """For a file of so many rows in `size` bytes of tokens: a power of two from 1 to 4,096.

    On average a block is then near a 1,024th of the file, but no less than 256 KiB and no more than 4 MiB.
    """
    target = min(max(size // 1024, 256 * KIB), 4 * MIB)
    most = min(max(3 * target * rows // max(2 * size, 1), 1), 4096)
    return 1 << most.bit_length() - 1


class Blocks(NamedTuple):
    """All that a scan keeps of a file's rows."""

    rows: int
    block_rows: int  # in each block but the last
    edges: bytes  # int64: the token at which each block starts, and last where they end
    digest: str = ""  # of the sidecar that they came from
    unmarked: bool = False  # the file was searched for eos or bos, and has none


def first_rows(rows: int, block_rows: int) -> Ints:
    """The row at which each block starts, and last where they end."""
    return np.append(np.arange(0, rows, block_rows), rows)


def blocks_of(ends: Iterable[Ints], size: int) -> Blocks:
    """The blocks of documents that end at these tokens, in one pass that holds only the blocks' edges.

    The rows of a block depend on the number of documents, which is known only at the end. But they only ever double
    as that number grows, so the edges so far are thinned to every second one each time.
    """
    edges, rows, block_rows, last = [0], 0, 1, 0
    for some in filter(len, ends):
        wider = rows_per_block(rows + len(some), size)
        if wider > block_rows:
            edges, block_rows = edges[:: wider // block_rows], wider
        edges += some[(-rows - 1) % block_rows :: block_rows].tolist()
        rows, last = rows + len(some), int(some[-1])
    return Blocks(rows, block_rows, np.array([*edges, last] if rows % block_rows else edges, "<i8").tobytes())
