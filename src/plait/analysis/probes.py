"""Sending some rows of one source through its ops, watching them on the way, and noting those that fail."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import pyarrow as pa

from plait.core import Columns, Context, Op, SourcePath, Streaming, Traits, Transform
from plait.core.changes import Change
from plait.ops.decode import Decode
from plait.ops.group_by_length import GroupByLength
from plait.ops.index import Index
from plait.ops.mix import Mix
from plait.ops.mix.conform import Conform
from plait.ops.pack import Pack
from plait.ops.read import Read
from plait.ops.repeat import Repeat
from plait.ops.replace import Fallible
from plait.ops.shuffle_buffer import BufferedShuffle
from plait.order.hashing import Ints
from plait.rows import Rows
from plait.rows.json_values import JSON
from plait.sources.base import FileRows, Place, Source
from plait.sources.memory import TableSource


@dataclass
class Failures:
    """Rows are known by their numbers in their source, so reading one twice counts it once."""

    causes: dict[int, tuple[Fallible, str]] = field(default_factory=dict)
    reached: dict[Fallible, set[int]] = field(default_factory=lambda: defaultdict(set))

    def sieve(self, op: Fallible, context: Context) -> Change:
        attempt = replace(op, replaces=True).attempt(context)  # which then does not raise

        def sift(rows: Rows) -> Rows:
            (done, failed), numbers = attempt(rows), rows.origins.row.tolist()
            self.reached[op].update(numbers)
            self.causes |= {numbers[index]: (op, reason) for index, reason in failed.items()}
            context.runtime.made_bytes += done.nbytes
            return done

        return sift


@dataclass(frozen=True, eq=False)
class _Probe(Transform):
    """Any change to rows. It may even drop some, since its pipeline is read once and needs no cursor."""

    gives: Columns | None
    make: Callable[[Context], Change]

    def derive(self) -> Traits:
        return replace(self.upstream.traits, columns=self.gives, size=None, indexed=False)

    def describe(self) -> str:
        return "probe"

    def bind(self, context: Context) -> Streaming:
        return self.upstream.bind(context).stream(context).changed_now(self.make(context))


def tapped(op: Op, see: Callable[[Context, Rows], Rows | None]) -> Op:
    """Shows rows to a function. If that returns rows, they go on in their place."""
    return _Probe(op, op.traits.columns, lambda context: lambda rows: see(context, rows) or rows)


class Excerpt(TableSource):
    """Some rows of another source, with their numbers there."""

    def __init__(self, table: pa.Table, whole: Source, numbers: Ints) -> None:
        super().__init__(table)
        self._whole, self._numbers = whole, numbers
        self._files, self.listed = whole._files, whole.listed
        # The table may hold objects as JSON text, as a block does.
        self.schema = pa.schema(whole.schema.field(each.name) if each.type == JSON else each for each in self.schema)

    def places(self, rows: Sequence[int]) -> list[Place]:
        return self._whole.places(rows)

    def file_rows(self) -> Iterator[FileRows]:
        return self._whole.file_rows()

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
    watch: Callable[[Op, Op], Op] = lambda op, _: op,
) -> Op:
    """A pipeline that sends `rows` through `ops` once and in order. `watch` may tap it before each of them.

    Rows that an op would replace go to `failures` instead. With `decoders`, so do all that cannot be decoded.
    """
    op: Op = tapped(Read.whole(rows), rows.renumber) if isinstance(rows, Excerpt) else Read.whole(rows)
    names = list(path)
    for each in ops:
        op, is_decoder = watch(op, each), decoders and isinstance(each, Decode)
        if isinstance(each, Mix):
            op = Conform(op, each, names.pop())
        elif isinstance(each, Pack):  # at its first length
            op = replace(each, upstream=op, lengths=None)
        elif isinstance(each, Fallible) and (each.replaces or (is_decoder and not each.hides_rows())):
            op = _Probe(op, each.traits.columns, partial(failures.sieve, each))
        elif isinstance(each, Transform) and not isinstance(each, Index | Repeat | BufferedShuffle | GroupByLength):
            op = replace(each, upstream=op)
    return op
