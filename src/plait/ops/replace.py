"""`on_error="replace"`: another row of the same source takes the slot of a row that an op fails on.

The stand-in follows from the seed, the epoch and the failed row's origin, so it is the same on any rank and after a
resume. It goes through all the ops that the failed row went through, and so passes the same filters and splits.
After `group_by_length`, it is the nearest in length of many such rows, so that it suits its batch.

It comes from the same block if possible, so that no more is read. A `MemoryError`, a result that is no dict, and a
worker process that keeps dying are never replaced.
"""

from __future__ import annotations

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import islice
from typing import Any, NamedTuple, cast

import numpy as np

from plait.core import Bound, Context, Op, RowWise, SourcePath, Transform
from plait.core.changes import Change, Changes
from plait.errors import ReplacedRowsWarning, RowError, warn, wrong
from plait.io.cancel import check_cancelled
from plait.ops.filter import Filter
from plait.ops.group_by_length import GroupByLength
from plait.ops.mix import Mix
from plait.ops.read import Read, first_late_exclusion
from plait.ops.repeat import Repeat
from plait.ops.select_columns import Select
from plait.ops.shuffle_buffer import BufferedShuffle
from plait.ops.sizes import sizes_of_column
from plait.order.hashing import Ints, hashes, key_of, permutation
from plait.rows import Rows
from plait.sources.row_set import RowSet

MOST_SHARE, MOST_ROWS = 0.01, 10  # failures may pass one of these, but not both
_BLOCKS, _TRIES = 16, 4  # a stand-in is sought in so many blocks, and so many rows of each may fail
# After group_by_length, so many rows are compared for each batch of a buffer, and so many are held at a time.
_ROWS_A_BATCH, _PIECE = 16, 32
_KEEP_ROWS = (Read, RowWise, Filter, Mix, Repeat, BufferedShuffle, GroupByLength)  # they give only rows of sources


class Failed(NamedTuple):
    """In place of a row's result."""

    reason: str


Way = list[Change | GroupByLength]  # what is done to a row, and where its size is looked at
Attempt = Callable[[Rows], tuple[Rows, dict[int, str]]]  # gives the rows that worked, and why each of the others failed


@dataclass(frozen=True, eq=False)
class Fallible(RowWise):
    """An op that can fail on a row, and whose results may be of any size.

    `replaces` is no part of `describe`, so that a run which stopped at a bad row can go on with it set.
    """

    replaces: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.replaces and (op := self.hides_rows()):
            raise wrong(
                "on_error",
                f'on_error="replace" takes another row from the source, so it cannot come after {op.explain()}. '
                "Replace rows before that operation, or cache() it first.",
            )

    @cached_property
    def planned(self) -> bool:
        """A stand-in may be a row that was excluded during the epoch, which only its origin shows."""
        return self.upstream.planned and not (self.replaces and first_late_exclusion(self) is not None)

    def hides_rows(self) -> Op | None:
        """An earlier op past which no other row of the source can be fetched."""
        ops = (op for _, chain in self.upstream.walk() for op in chain)
        return next((op for op in ops if not isinstance(getattr(op, "read", op), _KEEP_ROWS)), None)

    @abstractmethod
    def attempt(self, context: Context) -> Attempt:
        """Unless the op `replaces`, the function raises at the first failure."""

    @abstractmethod
    def thread_count(self, context: Context) -> int:
        """The threads of its own that it runs on."""

    def for_stand_in(self, context: Context, failed: Rows) -> Fallible:
        """The op that is tried on other rows, in place of one that has failed."""
        return self

    def change(self, context: Context) -> Change:
        attempt = self.attempt(context)
        return _Replacer(self, context, attempt) if self.replaces else lambda rows: attempt(rows)[0]

    def bind(self, context: Context) -> Bound:
        is_sifted = self.replaces and context.drop_after_grouping is not None
        upstream = self.upstream.bind(context.looking_at(None) if is_sifted else context)
        bound = upstream.then(Changes([self.change(context)], context.runtime, self.thread_count(context)))
        return bound.fetched() if is_sifted else bound


def without_failures(rows: Rows, results: Sequence[Any]) -> tuple[Rows, Sequence[Any], dict[int, str]]:
    """The rows that worked, their results, and why each of the others failed."""
    if Failed not in map(type, results):
        return rows, results, {}
    failures = {index: result.reason for index, result in enumerate(results) if type(result) is Failed}
    worked = np.delete(np.arange(len(rows)), list(failures))
    return rows.take(worked), [results[index] for index in worked.tolist()], failures


class _Replacer:
    def __init__(self, op: Fallible, context: Context, attempt: Attempt) -> None:
        self._op, self._context, self._attempt = op, context, attempt
        self._source = cache(partial(_Source, op.upstream, context))
        self._lock, self._seen, self._failed = threading.Lock(), 0, 0
        self._named: set[tuple[int, int]] = set()  # the first rows that failed, each by its source and number

    def __call__(self, rows: Rows) -> Rows:
        done, failures = self._attempt(rows)
        with self._context.locate_errors(rows):
            self._count(rows, failures)
        if not failures:
            return done
        parts = [done, *(self._stand_in(rows, index, reason) for index, reason in failures.items())]
        failed = np.array(list(failures))
        return Rows.interleave(parts, [np.delete(np.arange(len(rows)), failed), failed])

    def _count(self, rows: Rows, failures: dict[int, str]) -> None:
        """A call that raises counts nothing, because the loader then reads the same rows again."""
        origins = {index: (int(rows.origins.source[index]), int(rows.origins.row[index])) for index in failures}
        with self._lock:
            seen, failed, named = self._seen + len(rows), self._failed + len(failures), self._named
            if failures and failed > MOST_SHARE * seen and len(named | {*origins.values()}) > MOST_ROWS:
                raise RowError(
                    max(failures),
                    f"{failures[max(failures)]} That makes {failed:,} failures in {seen:,} rows, and "
                    f'on_error="replace" stops once they pass {MOST_SHARE:.0%} and {MOST_ROWS} rows. Fix the cause, '
                    "or filter out such rows.",
                )
            self._seen, self._failed = seen, failed
            for index, (source, row) in origins.items():
                if len(named) <= MOST_ROWS and (source, row) not in named:
                    named.add((source, row))
                    (place,) = self._context.sources[source][1].places([row])
                    last = " Further such rows are only counted, in stats()." if len(named) > MOST_ROWS else ""
                    message = f"{place}: {failures[index]} Another row takes its place.{last}"
                    warn(message, category=ReplacedRowsWarning)

    def _stand_in(self, rows: Rows, index: int, reason: str) -> Rows:
        number, pass_, row = (int(each[index]) for each in (rows.origins.source, rows.origins.pass_, rows.origins.row))
        source = self._source(number)
        key = self._context.key("replace", *source.path, pass_, row)
        op = self._op.for_stand_in(self._context, rows.slice(index, index + 1).decoded())
        attempt = self._attempt if op is self._op else op.attempt(self._context)
        for candidate in source.candidates(key, pass_, row):
            done, failures = attempt(candidate)
            if not failures:
                done.origins.replaced[:] = 1
                return done
        with self._context.locate_errors(rows):
            raise RowError(index, f"{reason} No other row of its source was found that works.")


class _Source:
    """Gives any row of one source as it would come out of `op`."""

    def __init__(self, op: Op, context: Context, number: int) -> None:
        self._number, self.path, self._context = number, context.sources[number][0], context
        read, self._way = _way_from(self.path, op, context)
        self._extent = read.extent
        self._excluded = RowSet.union(rows for _, rows in read.exclusions(replace(context, path=self.path)))
        # The pipeline has the source already.
        self._fetcher = read.fetcher(replace(context, path=self.path, sources=[]))

    def candidates(self, key: int, pass_: int, failed: int) -> Iterator[Rows]:
        """Other rows that reach the op, one at a time, and the most suitable first."""
        grouping = next((each for each in self._way if isinstance(each, GroupByLength)), None)
        if grouping and self._context.order > 1:
            for block, number in self._nearest(grouping, key, pass_, failed)[:_BLOCKS]:
                yield from self._rows(block, np.array([[number]]), pass_, self._way)
        for visit, block in enumerate(self._blocks(key, failed, _BLOCKS)):
            numbers = self._others(key_of(key, visit), block, failed)
            yield from islice(self._rows(block, numbers[:, None], pass_, self._way), _TRIES)

    def _nearest(self, grouping: GroupByLength, key: int, pass_: int, failed: int) -> list[tuple[int, int]]:
        """The blocks and numbers of some rows, by how near their sizes are to that of the failed row."""
        way, room = self._way[: self._way.index(grouping)], _ROWS_A_BATCH * grouping.batches

        def sized(block: int, pieces: Iterable[Ints]) -> Iterator[tuple[float, int, int]]:
            for rows in self._rows(block, pieces, pass_, way):
                alone = Rows({grouping.name: rows.columns[grouping.name]}, rows.origins).decoded()  # no file is read
                with self._context.locate_errors(rows):
                    sizes = sizes_of_column(grouping.name, alone.columns[grouping.name])
                # An earlier op's stand-in may come from any block.
                numbers = rows.origins.row
                yield from zip(sizes.tolist(), self._block_of(numbers), numbers.tolist(), strict=True)

        blocks = list(dict.fromkeys(self._blocks(key, failed, room)))
        wanted = next((size for size, *_ in sized(blocks[0], [np.array([failed])])), 0)
        found, equals = [], 0
        for visit, block in enumerate(blocks):
            numbers = self._others(key_of(key, visit), block, failed)[:room]
            pieces = (numbers[start : start + _PIECE] for start in range(0, len(numbers), _PIECE))
            for size, home, number in sized(block, pieces):
                found.append((abs(size - wanted), size, home, number))
                equals += size == wanted
                if equals == _TRIES:  # none could be nearer
                    room = 0
                    break
            if (room := room - len(numbers)) <= 0:
                break
        return [(block, number) for *_, block, number in sorted(found, key=lambda each: each[:2])]

    def _block_of(self, rows: Ints) -> list[int]:
        return cast(list[int], (self._extent.starts.searchsorted(rows, "right") - 1).tolist())

    def _blocks(self, key: int, row: int, count: int) -> list[int]:
        """The row's own block comes first, because it is in memory. The others are drawn by their number of rows."""
        extent = self._extent
        drawn = extent.start + (hashes(key, np.arange(count - 1)) % (extent.stop - extent.start)).astype(np.int64)
        ends = [extent.starts.searchsorted(row, "right"), *extent.kept_starts.searchsorted(drawn, "right")]
        return [int(end) - 1 for end in ends]

    def _others(self, key: int, block: int, failed: int) -> Ints:
        """The numbers of the block's other rows, in a random order."""
        numbers = self._extent.rows(block, self._fetcher.listing(block))
        numbers = numbers[permutation(key, len(numbers))]
        return numbers.compress((numbers != failed) & ~self._excluded.holds(numbers))

    def _rows(self, block: int, pieces: Iterable[Ints], pass_: int, way: Way) -> Iterator[Rows]:
        """What comes out at the end of `way` for each piece of the block's rows, if anything does."""
        held = self._fetcher.open([block])
        for numbers in pieces:
            check_cancelled()
            rows = self._fetcher.rows(np.full(len(numbers), pass_), numbers)
            rows.origins.source[:] = self._number
            for change in way:
                rows = change(rows) if len(rows) and callable(change) else rows
            if len(rows):
                yield rows
        del held


def _way_from(path: SourcePath, op: Op, context: Context) -> tuple[Read, Way]:
    """The source at `path`, and what is done to each of its rows until it comes out of `op`."""
    if isinstance(op, Mix):
        name = path[len(context.path)]
        read, way = _way_from(path, op.sources[name], replace(context, path=(*context.path, name)))
        return read, [*way, op.conformer(context.own_columns).of(name)]
    if not isinstance(op, Transform):
        return cast(Read, getattr(op, "read", op)), []  # `cache` wraps it, to read it in ranges
    read, way = _way_from(path, op.input if isinstance(op, Select) else op.upstream, context)
    if isinstance(op, GroupByLength):
        return read, [*way, op]
    return read, [*way, op.change(context)] if isinstance(op, RowWise | Filter) else way
