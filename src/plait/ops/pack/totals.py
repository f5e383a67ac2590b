"""What an index tells of a pack in advance: its tokens, its rows and what it loses.

With `overflow="truncate"` or "drop", that takes reading the whole index once for each row length. The result is cached.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from plait.core import Op
from plait.core.protocols import MOST_POSITIONS
from plait.errors import ConfigError
from plait.ops.pack.packer import Packer
from plait.ops.read import Read
from plait.ops.repeat import Repeat
from plait.order.hashing import Ints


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
    blocks, dropped = packer.counting.totals(read.extent, read.data())
    before = int(blocks.sum())
    blocks = read.without_excluded(blocks, packer.counting)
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
