"""Sending some rows of one source through its ops, and watching them on the way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from plait.analysis.sieve import Failures, sieved
from plait.core import Columns, Context, Op, RowWise, SourcePath, Transform
from plait.ops.group_by_length import GroupByLength
from plait.ops.index import Index
from plait.ops.mix import Mix
from plait.ops.mix.mixing import MixOptions
from plait.ops.pack import Pack
from plait.ops.read import Read
from plait.ops.repeat import Repeat
from plait.ops.shuffle_buffer import BufferedShuffle
from plait.order.hashing import Ints
from plait.rows import Rows
from plait.sources.base import Place, Source
from plait.sources.memory import TableSource

Watch = Callable[[Op, Op], Op]  # takes the pipeline so far and the next op, and may add a Tap between them


@dataclass(frozen=True, eq=False)
class Tap(RowWise):
    """Shows rows to a function. If that returns rows, they go on in their place."""

    see: Callable[[Context, Rows], Rows | None]

    def columns(self) -> Columns | None:
        return self.upstream.traits.columns

    def describe(self) -> str:
        return "tap"

    def change(self, context: Context) -> Callable[[Rows], Rows]:
        return lambda rows: self.see(context, rows) or rows


class Excerpt(TableSource):
    """Some rows of another source, with their numbers there."""

    def __init__(self, table: pa.Table, whole: Source, numbers: Ints) -> None:
        super().__init__(table)
        self._whole, self._numbers = whole, numbers

    def places(self, rows: Sequence[int]) -> list[Place]:
        return self._whole.places(rows)

    def renumber(self, _: Context, rows: Rows) -> Rows:
        """Errors and `split` go by a row's number in the whole source."""
        origins = rows.origins.copy()
        origins.row[:] = self._numbers[origins.row]
        return Rows(rows.columns, origins)


def isolated(
    rows: Source,
    path: SourcePath,
    ops: Sequence[Op],
    failures: Failures,
    *,
    decoders: bool = False,
    watch: Watch = lambda op, _: op,
) -> Op:
    """A pipeline that sends `rows` through `ops` once and in order. Each mix has this one source only.

    Rows that an op would replace go to `failures` instead. With `decoders`, so do all that cannot be decoded.
    """
    op: Op = Tap(Read.whole(rows), rows.renumber) if isinstance(rows, Excerpt) else Read.whole(rows)
    names = list(path)
    for each in ops:
        op = watch(op, each)
        if isinstance(each, Mix):
            name = names.pop()
            op = Mix({name: op}, [(0, {name: 1.0})], MixOptions(), each.label)
        elif isinstance(each, Pack):  # at its first length
            op = replace(each, upstream=op, lengths=None)
        elif isinstance(each, Transform) and not isinstance(each, Index | Repeat | BufferedShuffle | GroupByLength):
            op = sieved(each, op, failures, decoders)
    return op
