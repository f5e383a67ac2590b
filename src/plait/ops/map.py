"""A user's function, applied to each row or to many at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from plait.core import Context
from plait.errors import RowError, first_bad_row, wrong
from plait.ops.calls import call_each, call_on_threads, function_name, row_keys
from plait.ops.global_random import Again, RandomWatch, call_seeded
from plait.ops.load_files import without_bad_files
from plait.ops.replace import Attempt, Failed, Fallible, without_failures
from plait.order.hashing import key_of
from plait.rows import Rows
from plait.rows.dicts import DictReader

_BATCH_ROWS = 1024  # the most rows that a batched function gets in one call


@dataclass(frozen=True, eq=False)
class Map(Fallible):
    fn: Callable[..., Any]
    batched: bool = False
    with_rng: bool = False
    processes: int = 0
    stack: bool = False  # whether its arrays of one length form a matrix, as after packing
    threads: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.threads and self.processes:
            raise wrong("threads", "Pass threads or processes, not both. Threads suit work that releases the GIL.")
        if self.processes:
            from plait.runtime.workers import need_posix, ship

            need_posix("Pass processes=0")
            ship(self.fn)  # refuses a function that cannot be sent

    @cached_property
    def call(self) -> _Call:
        """One object for all epochs, since workers know a function by its identity."""
        earlier = sum(isinstance(each, Map) for each in self.upstream.chain())
        watch = None if self.processes else RandomWatch(self.explain())
        return _Call(self.fn, self.with_rng, self.explain() if self.replaces else None, watch, earlier)

    def describe(self) -> str:
        return "map(with_rng)" if self.with_rng else "map"

    def explain(self) -> str:
        return f"map({function_name(self.fn)})"

    def thread_count(self, context: Context) -> int:
        return self.threads

    def attempt(self, context: Context) -> Attempt:
        apply = _Mapper(self, context).apply
        return without_bad_files(apply) if self.replaces else apply


class _Mapper:
    def __init__(self, op: Map, context: Context) -> None:
        self._op, self._context = op, context
        self._readers: dict[tuple[str, ...], DictReader] = {}
        # Two functions that draw for the same row must not draw the same numbers.
        earlier = sum(isinstance(each, Map) and each.with_rng for each in op.upstream.chain())
        self._key, self._needs_keys = context.key("rng", earlier), bool(op.with_rng or op.processes)
        self._most_rows = _BATCH_ROWS
        self._call_each: Callable[[list[Any]], list[Any]] = partial(call_each, op.call, context=context)
        if op.processes:
            self._call_each = partial(context.runtime.workers.map, op.call, processes=op.processes)
        elif op.threads:
            self._call_each = partial(call_on_threads, op.call, context=context, threads=op.threads)

    def apply(self, rows: Rows) -> tuple[Rows, dict[int, str]]:
        if self._op.batched:
            size = min(self._most_rows, -(-len(rows) // max(1, self._op.processes, self._op.threads)))
            edges = [*range(0, len(rows), size), len(rows)]
            return self._apply_batches([rows.slice(*edge) for edge in pairwise(edges)])
        with self._context.locate_errors(rows):
            rows = rows.decoded(for_python=True)
            items: list[Any] = rows.dicts()
            if self._needs_keys:
                items = list(zip(items, self._keys(rows), strict=True))
            rows, results, failures = without_failures(rows, self._call(items))
        with self._context.locate_errors(rows):  # those that are left
            return Rows(self._reader(rows).columns(results, rows.columns), rows.origins) if results else rows, failures

    def _reader(self, rows: Rows) -> DictReader:
        """One for each order of input columns, since the sources of a mix by batch may differ in theirs."""
        new = DictReader(self._op.explain(), self._op.stack or self._op.traits.packed)
        return self._readers.setdefault(tuple(rows.columns), new)

    def _apply_batches(self, batches: list[Rows]) -> tuple[Rows, dict[int, str]]:
        decoded = list(map(self._decoded, batches))  # a second try decodes again: a function may change its input
        items = list(map(self._item, decoded))
        try:
            results = self._call(items)
        except RowError as failure:
            rows = batches[failure.index]
            found = first_bad_row(len(rows), lambda count: self._call([self._item(rows.slice(0, count))]), RowError)
            row, error = found or (0, failure)
            alone = len(rows) == 1 or first_bad_row(1, lambda _: self._call([self._item(rows.slice(row, row + 1))]))
            with self._context.locate_errors(rows):
                # If no row fails by itself, the first stands for the call.
                error, among = (
                    (error, "") if alone else (failure, f" (in the call on {len(rows)} rows that starts here)")
                )
                raise RowError(row if alone else 0, error.reason + among) from error.__cause__
        parts, failures, first = [], {}, 0
        for result, rows, given in zip(results, batches, decoded, strict=True):
            if type(result) not in (Failed, Again):
                parts.append(self._from_batch(result, given))
            elif len(rows) == 1:
                failures[first] = result.reason
            else:
                if type(result) is Again:  # only a call on one row can be seeded for that row
                    self._most_rows = 1
                size = 1 if type(result) is Again else -(-len(rows) // 2)  # halves show which rows are at fault
                done, failed = self._apply_batches([rows.slice(at, at + size) for at in range(0, len(rows), size)])
                parts.append(done)
                failures |= {first + index: reason for index, reason in failed.items()}
            first += len(rows)
        return Rows.concat(parts), failures

    def _decoded(self, rows: Rows) -> Rows:
        with self._context.locate_errors(rows):
            return rows.decoded(for_python=True)

    def _item(self, rows: Rows) -> Any:
        with self._context.locate_errors(rows):
            return (rows.lists(), self._keys(rows)) if self._needs_keys else rows.lists()

    def _from_batch(self, result: Any, rows: Rows) -> Rows:
        with self._context.locate_errors(rows):
            self._reader(rows).check(result, 0)
            for name, values in result.items():
                is_column = (
                    hasattr(values, "__len__")
                    and getattr(values, "ndim", 1) > 0
                    and not isinstance(values, str | bytes | Mapping)
                )
                if not is_column or len(values) != len(rows):
                    got = f"{len(values)} values" if is_column else f"one {type(values).__name__}"
                    raise RowError(
                        0,
                        f"{self._op.explain()} gave {got} in {name!r} for the {len(rows)} rows from here. "
                        "A map gives one row for each row; use filter to drop rows.",
                    )
        lists = {name: getattr(values, "to_pylist", values.__iter__)() for name, values in result.items()}
        return Rows(self._reader(rows).from_lists({k: list(v) for k, v in lists.items()}, rows.columns), rows.origins)

    def _call(self, items: list[Any]) -> list[Any]:
        try:
            results = self._call_each(items)
            for index, item in enumerate(items if self._op.processes else ()):
                while type(results[index]) is Again and (not self._op.batched or len(item[1]) == 1):
                    results[index] = self._call_again(item, index)
            return results
        except RowError as error:
            raise RowError(error.index, f"{self._op.explain()} failed: {error.reason}") from error.__cause__

    def _call_again(self, item: Any, index: int) -> Any:
        """A worker has imported torch during its call, too late to seed it."""
        try:
            return self._call_each([item])[0]
        except RowError as error:
            raise RowError(index, error.reason) from error.__cause__

    def _keys(self, rows: Rows) -> list[int]:
        return row_keys(self._key, rows, self._context)


@dataclass(frozen=True)
class _Call:
    """Makes the generators where the function runs, so that a worker is sent only their keys."""

    fn: Callable[..., Any]
    with_rng: bool
    replacing: str | None  # the op's name, if a failure is a result like any other
    watch: RandomWatch | None  # None in a worker process, whose global generators are seeded
    earlier: int  # functions, from whose seeds this one's must differ

    def __call__(self, item: Any) -> Any:
        data, keys = item if self.with_rng or self.watch is None else (item, 0)
        arguments = [data]
        if self.with_rng:
            arguments.append(list(map(_generator, keys)) if isinstance(keys, list) else _generator(keys))
        try:
            if self.watch is None:
                seeds = [key_of(key, self.earlier) for key in (keys if isinstance(keys, list) else [keys])]
                result = call_seeded(partial(self.fn, *arguments), seeds)
            else:
                result = self.watch.call(self.fn, *arguments) if self.watch.watching else self.fn(*arguments)
        except Exception as error:
            if self.replacing is None or isinstance(error, MemoryError):  # which says nothing about the row
                raise
            return Failed(f"{self.replacing} failed: {type(error).__name__}: {str(error).rstrip('.')}.")
        return dict(result) if isinstance(result, dict) else result  # it may reuse its dict


def _generator(key: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(key))
