"""A shuffle for streams: each lane fills a buffer with its next rows, permutes it, and serves it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from plait.core import (
    Bound,
    Context,
    GroupCursor,
    GroupReader,
    Groups,
    Reader,
    Sifted,
    SourcePath,
    StarvationGuard,
    Streaming,
    Traits,
    Transform,
)
from plait.errors import StateError
from plait.ops.read import excludes_later
from plait.order.grouping import sizes_of
from plait.order.hashing import Ints, hashes, permutation
from plait.rows import Rows
from plait.sources.row_set import RowSet

Arrange = Callable[
    [Rows, int, int, int], Ints
]  # (the rows of whole buffers, first buffer's number, lane, pass) -> order


@dataclass(frozen=True, eq=False)
class BufferedShuffle(Transform):
    size: int

    def __post_init__(self) -> None:
        self.refuse_after_batches()
        self.refuse_after_lengths()

    def derive(self) -> Traits:
        return replace(self.upstream.traits, indexed=False, shuffled=True)

    def describe(self) -> str:
        return f"shuffle_buffer({self.size})"

    def bind(self, context: Context) -> Streaming:
        size = -(-self.size // context.lanes)

        def arrange(rows: Rows, first: int, lane: int, pass_: int) -> Ints:
            whole, rest = divmod(len(rows), size)
            keys = hashes(context.key("buffer", len(self.chain()), lane, pass_), first + np.arange(whole + 1))
            orders = permutation(keys[:whole, None], size if whole else 0) + size * np.arange(whole)[:, None]
            return np.concatenate([orders.ravel(), permutation(keys[whole:], rest) + size * whole])

        return in_buffers(self, self.upstream.bind, context, size, arrange)


def in_buffers(
    op: Transform, bind: Callable[[Context], Bound], context: Context, size: int, arrange: Arrange
) -> Streaming:
    """The rows of `bind`, rearranged within each buffer of `size` rows."""
    withholds = excludes_later(op)
    if withholds and (op.traits.packed or op.traits.by_batch):
        raise StateError(
            f"{op.explain()} has arranged {'packed rows' if op.traits.packed else 'whole batches'}, so no rows can "
            "be excluded before the next epoch. Pass over the batches with Loader.skip, or give the source weight 0."
        )
    # The buffer in hand is filled already, so new weights in a mix upstream take effect with the next one.
    clock, drop_after_grouping = None if withholds else context.clock, dict[SourcePath, RowSet]()
    inner = context.timed_by(clock and (lambda lane, step: -(-clock(lane, step) // size) * size))
    inner = (
        inner if context.drop_after_grouping is not None else replace(inner, drop_after_grouping=drop_after_grouping)
    )
    upstream = bind(inner).stream(inner)

    def open_lane(reader: Reader, own: GroupCursor, lane: int, pass_: int) -> Reader:
        buffers = _Buffers(reader, own, size, lambda rows, first: arrange(rows, first, lane, pass_))
        if not drop_after_grouping:
            return buffers
        return Sifted(
            buffers, lambda rows: ~context.among(drop_after_grouping, rows.origins), StarvationGuard(op, context, lane)
        )

    return replace(upstream.behind(context, GroupCursor, open_lane), size=None if withholds else upstream.size)


class _Buffers(GroupReader):
    def __init__(self, upstream: Reader, own: GroupCursor, size: int, arrange: Callable[[Rows, int], Ints]) -> None:
        super().__init__(upstream, own)
        self._size, self._arrange = size, arrange

    def next_groups(self, first: int, wanted: int) -> Groups | None:
        rows = self.upstream.peek(-(-wanted // self._size) * self._size)
        if not len(rows):
            return None
        edges = np.append(np.arange(0, len(rows), self._size), len(rows))
        return Groups(rows.take(self._arrange(rows, first)), sizes_of(edges), edges)
