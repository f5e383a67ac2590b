"""A shuffle for streams: each lane fills a buffer with its next rows, permutes it, and serves it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from plait.core import Context, Streaming, Traits, Transform
from plait.core.passes import PassStarts
from plait.ops.buffers import in_buffers
from plait.ops.read import reads_in
from plait.order.hashing import Ints, hashes, permutation
from plait.rows import Rows


@dataclass(frozen=True, eq=False)
class BufferedShuffle(Transform):
    size: int

    def __post_init__(self) -> None:
        self.refuse_after_batches()
        self.refuse_after_lengths()
        self.upstream.check_buffer("shuffle_buffer", self.size)

    @cached_property
    def planned(self) -> bool:
        return self.upstream.planned

    def derive(self) -> Traits:
        return replace(self.upstream.traits, indexed=False, shuffled=True)

    def describe(self) -> str:
        return f"shuffle_buffer({self.size})"

    def bind(self, context: Context) -> Streaming:
        size = -(-self.size // context.lanes)
        # The rows of a measured source's pass all come before those of its next.
        reads = reads_in(self, context.path) if context.order > 1 else {}
        measured = {path for path, read in reads.items() if read.extent.measurements}

        def arrange(rows: Rows, first: int, lane: int, pass_: int) -> Ints:
            whole, rest = divmod(len(rows), size)
            keys = hashes(context.key("buffer", len(self.chain()), lane, pass_), first + np.arange(whole + 1))
            orders = permutation(keys[:whole, None], size if whole else 0) + size * np.arange(whole)[:, None]
            order: Ints = np.concatenate([orders.ravel(), permutation(keys[whole:], rest) + size * whole])
            if not measured:
                return order
            passes, by_source = PassStarts(rows.origins), np.array([path in measured for path, _ in context.sources])
            cuts = np.concatenate([passes.cuts(start, start + size) for start in range(0, len(rows), size)])
            cuts = cuts[by_source[passes.sources[cuts]]]
            return order[np.lexsort((cuts.searchsorted(order, "right"), order // size))] if len(cuts) else order

        return in_buffers(self, self.upstream.bind, context, size, arrange)
