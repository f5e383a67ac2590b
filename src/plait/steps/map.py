"""A user's function, applied to each row or to many at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from plait.core.context import Context, Stopped
from plait.core.step import RowWise
from plait.errors import RowError
from plait.order.hashing import key_of
from plait.rows.table import RecordReader, Rows

_BATCH_ROWS = 1024  # the most rows that a batched function gets in one call


@dataclass(frozen=True, eq=False)
class Map(RowWise):
    fn: Callable[..., Any]
    batched: bool = False
    with_rng: bool = False
    processes: int = 0
    stack: bool = False  # whether its arrays of one length form a matrix, as after packing

    def __post_init__(self) -> None:
        if self.processes:
            from plait.runtime.workers import Workers

            Workers(self.fn, self.processes)  # starts nothing, but refuses a function that cannot be sent

    def describe(self) -> str:
        return "map(with_rng)" if self.with_rng else "map"

    def explain(self) -> str:
        return f"map({function_name(self.fn)})"

    def change(self, context: Context) -> Callable[[Rows], Rows]:
        return _Mapper(self, context).apply


class _Mapper:
    def __init__(self, step: Map, context: Context) -> None:
        self._step, self._context = step, context
        self._reader = RecordReader(step.explain(), step.stack or step.traits.packed)
        # Two functions that draw for the same row must not draw the same numbers.
        earlier = sum(isinstance(each, Map) and each.with_rng for each in step.upstream.chain())
        self._key = context.key("rng", earlier)
        call = _Call(step.fn, step.with_rng)
        self._call_each: Callable[[list[Any]], list[Any]] = lambda items: call_each(call, items, context)
        if step.processes:
            from plait.runtime.workers import Workers

            workers = Workers(call, step.processes)
            context.resources.callback(workers.close)
            self._call_each = workers.map

    def apply(self, rows: Rows) -> Rows:
        if self._step.batched:
            size = min(_BATCH_ROWS, -(-len(rows) // max(1, self._step.processes)))
            edges = [*range(0, len(rows), size), len(rows)]
            return Rows.concat(self._apply_batches([rows.slice(*edge) for edge in pairwise(edges)]))
        with self._context.locate_errors(rows):
            items: list[Any] = rows.records()
            if self._step.with_rng:
                items = list(zip(items, self._keys(rows), strict=True))
            return Rows(self._reader.columns(self._call(items), rows.columns), rows.origins)

    def _apply_batches(self, batches: list[Rows]) -> list[Rows]:
        items = [self._item(rows) for rows in batches]
        try:
            results = self._call(items)
        except RowError as error:
            rows = batches[error.index]
            if len(rows) > 1:
                # Halving finds the row at fault. If neither half fails, the first row stands for the batch.
                self._apply_batches([rows.slice(0, len(rows) // 2), rows.slice(len(rows) // 2, len(rows))])
            with self._context.locate_errors(rows):
                among = f" (in the call on {len(rows)} rows that starts here)" if len(rows) > 1 else ""
                raise RowError(0, error.reason + among) from error.__cause__
        return [self._from_batch(result, rows) for result, rows in zip(results, batches, strict=True)]

    def _item(self, rows: Rows) -> Any:
        with self._context.locate_errors(rows):
            return (rows.lists(), self._keys(rows)) if self._step.with_rng else rows.lists()

    def _from_batch(self, result: Any, rows: Rows) -> Rows:
        with self._context.locate_errors(rows):
            self._reader.check(result, 0)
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
                        f"{self._step.explain()} gave {got} in {name!r} for the {len(rows)} rows from here. "
                        "A map gives one row for each row; use filter to drop rows.",
                    )
        lists = {name: getattr(values, "to_pylist", values.__iter__)() for name, values in result.items()}
        return Rows(self._reader.from_lists({k: list(v) for k, v in lists.items()}, rows.columns), rows.origins)

    def _call(self, items: list[Any]) -> list[Any]:
        try:
            return self._call_each(items)
        except RowError as error:
            raise RowError(error.index, f"{self._step.explain()} failed: {error.reason}") from error.__cause__

    def _keys(self, rows: Rows) -> list[int]:
        sources = self._context.sources
        return [
            key_of(self._key, *sources[source][0], pass_, row, start)
            for source, pass_, row, start, _, _ in rows.origins.firsts(0).tolist()
        ]


@dataclass(frozen=True)
class _Call:
    """Runs where the function does, so that of the generators only their keys go to a worker."""

    fn: Callable[..., Any]
    with_rng: bool

    def __call__(self, item: Any) -> Any:
        if self.with_rng:
            data, keys = item
            result = self.fn(data, list(map(_generator, keys)) if isinstance(keys, list) else _generator(keys))
        else:
            result = self.fn(item)
        return dict(result) if isinstance(result, dict) else result  # it may reuse its dict


def _generator(key: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(key))


def call_each(fn: Callable[[Any], Any], items: Sequence[Any], context: Context) -> list[Any]:
    results: list[Any] = []
    stopping = context.stopping.is_set
    for item in items:
        if stopping():
            raise Stopped
        try:
            results.append(fn(item))
        except Exception as error:
            raise RowError(len(results), f"{type(error).__name__}: {error}") from error
    return results


def function_name(fn: object) -> str:
    return getattr(fn, "__name__", type(fn).__name__)
