"""Computing a sample of a cache's rows again, to see that its functions still give them."""

from __future__ import annotations

import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from plait.core import Context, Indexed, Op, Reader, RowWise, Slots
from plait.errors import ConfigError, PlaitError, ReplacedRowsWarning
from plait.io.remote import REQUESTS
from plait.ops.filter import Filter
from plait.ops.from_iterable import FromIterable
from plait.ops.read import Read, reads_in
from plait.ops.select_columns import as_run
from plait.order.grouping import offsets_of
from plait.order.hashing import Ints
from plait.prepare import places, splitting
from plait.prepare.comparing import VERDICT, Differences, differing_values, is_alike, not_computed
from plait.prepare.documents import Documents
from plait.prepare.folder import Folder
from plait.prepare.functions import function_of, functions_in
from plait.prepare.manifest import Manifest
from plait.prepare.samples import MOST_PASSES, ROWS, in_windows, places_to_sample, with_enough_kept
from plait.prepare.source import CacheSource
from plait.prepare.tasks import Cursor, whole_cursor
from plait.rows import Rows
from plait.runtime.executor import parallel_map
from plait.runtime.runtime import Runtime
from plait.sources.base import Place

_MOST_NOTED = 100  # differences in one column
_READ_ROWS, _READ_BYTES = 256, 32 * 2**20  # that are compared at a time
_MOST_FILTERED = 100_000  # rows that a prefix may read to find those that a strict filter keeps
_FEWEST_PASSES, _PASSES_SECONDS = 3, 1.0
_MOST_TASKS = 16  # of an unfinished cache, whose first rows are computed again

_Ends = dict[int, Cursor | None]  # the finished tasks, each with the cursor after its last row if that can be opened


class _Piece(NamedTuple):
    """Some rows as they come out now."""

    rows: Rows
    stored: Ints  # for each, its number in the cache, or -1 if the cache lacks it
    dropped: Ints = np.empty(0, np.int64)  # the numbers of stored rows that no longer come


def refuse_other_rows(op: Op, folder: Folder, stored: CacheSource, order: int, tasks: _Ends | None = None) -> None:
    """`tasks` are given for a cache that is not finished."""
    if not functions_in(op):  # all else is in the manifest
        return
    with _computing(order) as context:
        replay = _Replay(op, folder, stored, context, tasks)
        _refuse_steady(replay, replay.is_spread)
        if tasks is None and not _has_positions(op):
            _refuse_steady(Documents(op, folder, context), True)


def save_documents(op: Op, folder: Folder, manifest: Manifest) -> None:
    """It comes after the last task, so that a function that remembers rows has seen none too early."""
    if functions_in(op) and not _has_positions(op):
        # A row that fails here may be one that the cache never reached, so that must not cost the finished work.
        with _computing(manifest.order) as context, suppress(PlaitError):
            Documents(op, folder, context).save(manifest.losses.get("filtered_rows", 0))


def _has_positions(op: Op) -> bool:
    """Whether any of its rows can be computed alone."""
    return splitting.is_divisible(op) or (op.traits.indexed and not op.traits.gaps)


@contextmanager
def _computing(order: int) -> Iterator[Context]:
    with closing(Runtime()) as runtime, warnings.catch_warnings():
        warnings.simplefilter("ignore", ReplacedRowsWarning)
        yield Context(runtime, order=order)


def _refuse_steady(sample: _Replay | Documents, is_spread: bool) -> None:
    """A column that also differs from one computing to the next says nothing of an edit, and is passed over."""
    found, began = sample.differences(0), time.monotonic()
    # If chance made many rows differ it shows at once. In a prefix, though, one row may move all the others.
    count = min(map(len, found.values()), default=1) if is_spread else 1
    for again in range(1, max(_FEWEST_PASSES, MOST_PASSES // count)):
        if not found or (again >= _FEWEST_PASSES and time.monotonic() - began > _PASSES_SECONDS):
            break
        repeated = sample.differences(again)
        found = {name: values for name, values in found.items() if is_alike(values, repeated.get(name))}
    if found:
        raise ConfigError(
            f"{sample.in_words(found)} A function before cache() has changed, or something that it uses. Delete "
            "the folder, or choose another. To keep the stored rows, pass version=, or read() the folder."
        )


class _Replay:
    def __init__(self, op: Op, folder: Folder, stored: CacheSource, context: Context, tasks: _Ends | None) -> None:
        self._op, self._folder, self._stored, self._context, self._tasks = op, folder, stored, context, tasks
        self._fetcher, self._total = Read.whole(stored).fetcher(context), int(stored.block_rows.sum())
        self._stops: dict[int, int] = {}  # by a run's first row, so that it always ends at the same one

    def differences(self, again: int) -> Differences:
        """By a row's number in the cache or, if it has none, by a negative one.

        Each time it takes another number of rows at once, since a batched function may depend on that.
        """
        found: Differences = defaultdict(dict)
        size = max(1, min(_READ_ROWS, _READ_BYTES // max(1, self._stored.row_bytes)) // (1 + again))
        seen = stand_ins = 0
        for now, numbers, dropped in self._computed(size):
            found[VERDICT].update(dict.fromkeys(dropped.tolist(), False))
            found[VERDICT].update(dict.fromkeys((-1 - seen - np.flatnonzero(numbers < 0)).tolist(), True))
            seen, stand_ins = seen + len(now), stand_ins + (int(now.origins.replaced.sum()) if len(now) else 0)
            if len(both := np.flatnonzero(numbers >= 0)):
                now, numbers = now.take(both), numbers[both]
                then = self._fetch(numbers)
                for name in {**then.columns, **now.columns}:
                    for row, value in differing_values(then, now, name, _MOST_NOTED - len(found[name])):
                        found[name][int(numbers[row])] = value
        # A row that failed then need not fail now, nor the other way round.
        replaced = self._stored.losses.get("replaced_rows", 0)
        allowed = stand_ins + min(replaced, 3 + 3 * replaced * seen // max(1, self._total))
        if allowed and not self.is_spread:  # a stand-in may move all the rows after it
            return {name: {0: values[0]} for name, values in found.items() if 0 in values}
        return {name: values for name, values in found.items() if len(values) > min(allowed, _MOST_NOTED - 1)}

    def in_words(self, found: Differences) -> str:
        name = VERDICT if VERDICT in found else next(iter(found))
        row, value = next(iter(found[name].items()))
        if row < 0:
            return f"The pipeline now gives rows that the cache {self._folder.path} does not hold."
        files, pieces = self._stored.pieces(np.array([row]), absolute=False)
        file, in_file, line = (int(field[0]) for field in pieces.fields[:3])
        place = Place(files[file], in_file, line or None)
        if name == VERDICT:
            return f"{place}: the cache {self._folder.path} holds this row, but the pipeline no longer gives it."
        then = self._fetch(np.array([row])).plain_dicts()[0].get(name)
        return f"{place}: {name!r} is now {value!r:.80}, but the cache {self._folder.path} holds {then!r:.80}."

    def _fetch(self, numbers: Ints) -> Rows:
        return self._fetcher.rows(np.zeros_like(numbers), numbers)

    def _computed(self, size: int) -> Iterator[_Piece]:
        pieces = self._of_source if self._filtered else self._at_positions if self.is_spread else self._prefix
        try:
            for piece in pieces(size):
                yield piece._replace(rows=piece.rows.decoded())
        except PlaitError as error:
            if isinstance(error, ConfigError) and any(isinstance(op[0], FromIterable) for _, op in self._op.walk()):
                return  # an iterator that is used up gives nothing to compare
            raise not_computed(error, self._folder.path) from error

    @cached_property
    def is_spread(self) -> bool:
        return self._filtered is not None or (self._op.traits.indexed and not self._op.traits.gaps)

    @cached_property
    def _sample(self) -> tuple[Ints, Ints, Ints]:
        """Spread positions in the finished tasks' input, their tasks, and their stored rows if none is dropped."""
        numbers, starts, sizes = np.array([0]), np.array([0]), np.array([self._total])
        if splitting.is_divisible(self._op):
            edges = np.array(splitting.task_cuts(self._op))
            numbers = np.arange(len(edges) - 1) if self._tasks is None else np.array(sorted(self._tasks))
            starts, sizes = edges[numbers], np.diff(edges)[numbers]
        reads, firsts = [*reads_in(self._op).values(), Read.whole(self._stored)], offsets_of(sizes)
        width = min(int(read.source.block_rows.max(initial=1)) for read in reads)
        rows = in_windows(ROWS, int(firsts[-1]), places_to_sample(reads, ROWS), width)
        which = firsts.searchsorted(rows, "right") - 1
        return rows - firsts[which] + starts[which], numbers[which], rows

    @cached_property
    def _filtered(self) -> tuple[Ints, Ints] | None:
        """A sample of the source's rows, kept and dropped ones, and their numbers in the cache or -1.

        None unless the cache knows which rows its filters kept.
        """
        if not (splitting.is_divisible(self._op) and splitting.drops_rows(self._op)):
            return None
        positions, tasks, _ = self._sample
        shards, sampled = self._stored.shards, set(tasks.tolist())
        chosen = [at for at, shard in enumerate(shards) if shard.task in sampled and shard.rows]
        threads = REQUESTS if self._stored.remote else 1
        found = list(parallel_map(lambda at: places.load_kept(self._folder, shards[at]), chosen, threads))
        if any(each is None for each in found):
            return None
        firsts, (read, *_) = offsets_of(np.array([shard.rows for shard in shards])), self._op.chain()
        assert isinstance(read, Read)
        kept = np.concatenate([np.empty(0, np.int64), *found])
        stored = np.concatenate([np.empty(0, np.int64), *(np.arange(*firsts[at : at + 2]) for at in chosen)])
        references = read.bind(replace(self._context, references=True, dry=True))
        assert isinstance(references, Indexed)
        rows = references.fetch(Slots(0 * positions, positions)).origins.row if len(positions) else positions
        rows = rows[~read.excluded.holds(rows)]
        starts = read.extent.starts
        is_near = np.isin(starts.searchsorted(kept, "right"), starts.searchsorted(rows, "right"))  # in the same blocks
        rows = with_enough_kept(rows, np.sort(kept[is_near]), ROWS)
        return rows, _looked_up(rows, kept, stored)

    def _of_source(self, size: int) -> Iterator[_Piece]:
        assert self._filtered is not None
        (read, *ops), (numbers, stored) = as_run(self._op), self._filtered
        assert isinstance(read, Read)
        fetcher = read.fetcher(self._context)
        changes = [op.change(self._context) for op in ops if isinstance(op, RowWise | Filter)]
        for start in range(0, len(numbers), size):
            some, then = numbers[start : start + size], stored[start : start + size]
            rows = fetcher.rows(0 * some, some)
            for change in changes:
                rows = change(rows) if len(rows) else rows
            given = rows.origins.row
            yield _Piece(rows, _looked_up(given, some, then), then[(then >= 0) & ~np.isin(some, given)])

    def _at_positions(self, size: int) -> Iterator[_Piece]:
        bound, (positions, _, stored) = self._op.bind(self._context), self._sample
        assert isinstance(bound, Indexed)
        for start in range(0, len(positions), size):
            some = positions[start : start + size]
            yield _Piece(bound.fetched().fetch(Slots(0 * some, some)), stored[start : start + size])

    def _prefix(self, size: int) -> Iterator[_Piece]:
        """The first rows. An unfinished cache has no sample of documents, so also those of some later tasks."""
        stream, ends = self._op.bind(self._context).stream(self._context), self._tasks or {}
        hole = min(set(range(len(ends) + 1)) - ends.keys()) if self._tasks is not None else np.inf
        total = sum(shard.rows for shard in self._stored.shards if shard.task < hole)
        filtered = self._stored.losses.get("filtered_rows", 0)
        given = max(sum(read.stop - read.start for read in reads_in(self._op).values()), total + filtered, 1)
        wanted = int(np.clip(_MOST_FILTERED * (given - filtered) // given, 1, ROWS))
        yield from self._run(stream.open(0, 0, stream.start()), 0, total, wanted, size)
        can_seek = not any(isinstance(chain[0], FromIterable) for _, chain in self._op.walk())
        later = [(task, cursor) for task, cursor in ends.items() if cursor and can_seek and task + 1 < hole]
        for task, cursor in later[:: -max(1, -(-len(later) // _MOST_TASKS))]:
            first = sum(shard.rows for shard in self._stored.shards if shard.task <= task)
            reader = stream.open(0, 0, whole_cursor(stream, cursor))
            yield from self._run(reader, first, total, 1 + wanted // _MOST_TASKS, size)

    def _run(self, reader: Reader, first: int, total: int, wanted: int, size: int) -> Iterator[_Piece]:
        """The rows from `first` on, until they hold the `wanted` documents."""
        by_rows = any(op.traits.packed and function_of(op) for _, chain in self._op.walk() for op in chain)
        start, documents, known = first, 0, self._stops.get(first)
        stop = known or (min(total, first + wanted) if by_rows else total)
        while start < stop and (known or by_rows or documents < wanted):
            count = min(size, stop - start, max(8, start - first))
            rows, numbers = reader.read(count)[0], np.arange(start, start + count)
            yield _Piece(rows, numbers[: len(rows)], numbers[len(rows) :])
            if len(rows) < count:
                return
            start, documents = start + count, documents + int((rows.origins.start <= 0).sum())  # their first pieces
        self._stops[first] = start
        if start == total and self._tasks is None and len(rows := reader.read(1)[0]):
            yield _Piece(rows, np.array([-1]))


def _looked_up(wanted: Ints, keys: Ints, values: Ints) -> Ints:
    """The value of each wanted key, or -1."""
    order = np.append(keys.argsort(), -1)
    at = order[keys.searchsorted(wanted, sorter=order[:-1])]
    return np.where(np.append(keys, -1)[at] == wanted, np.append(values, -1)[at], -1)
