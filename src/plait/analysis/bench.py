"""One rank's speed, and the share of its time that each step takes."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from typing import Any, ParamSpec, TypeVar

from plait.analysis.batches import batches
from plait.analysis.lengths import pack_in
from plait.core import Bound, Context, Cursors, Indexed, Op, Reader, RowWise, SourcePath, Traits, Transform, name_of
from plait.dataset import Dataset
from plait.io.progress import progress
from plait.loader.loader import Loader
from plait.ops.index import Filtered, Index
from plait.ops.mix import Mix
from plait.ops.read import Read
from plait.recipe.parse import Recipe
from plait.rows import Rows

P = ParamSpec("P")
T = TypeVar("T")
Label = tuple[str, str]  # a source, and one of its steps

_BATCHING = "making batches"


def benchmark(recipe: Recipe, seconds: float, world_size: int) -> dict[str, Any]:
    options: dict[str, Any] = {"rank": 0, "world_size": world_size, "steps": None}
    speed = _speed(recipe.loader(**options), seconds, "Measuring the speed")

    # Without prefetching, only one step works at any moment, so their times add up to the whole.
    watch = _Stopwatch()
    timed = Dataset(_timed(recipe.dataset._op, (), watch))
    loader = Loader(timed, **{**recipe.options, **options, "prefetch": 0})
    watch.around(("", _BATCHING), _speed)(loader, seconds, "Timing each step")
    whole = sum(watch.seconds.values())
    steps = [
        {"source": source or None, "step": step, "share": spent / whole}
        for (source, step), spent in sorted(watch.seconds.items(), key=lambda item: -item[1])
    ]
    by_step: dict[str, float] = defaultdict(float)
    for (_, step), spent in watch.seconds.items():
        by_step[step] += spent / whole
    return {**speed, "limit": max(by_step, key=by_step.__getitem__), "steps": steps}


def _speed(loader: Loader, seconds: float, description: str) -> dict[str, float]:
    with loader, progress(description, seconds) as advance:
        stream, began = batches(loader, 2**40), time.perf_counter()
        next(stream)
        first = shown = now = time.perf_counter()
        for span in (seconds / 3, seconds * 2 / 3):  # the first third warms up the prefetcher, and is not counted
            before, start = loader.stats(), now
            while now - start < span:
                next(stream)
                if (now := time.perf_counter()) - shown > 0.1:
                    advance(now - shown)
                    shown = now
        after = loader.stats()
    units = {"batches": "step", "rows": "rows", "tokens": "tokens"}
    rates = {f"{unit}_per_second": (after[key] - before[key]) / (now - start) for unit, key in units.items()}
    return {**rates, "first_batch_seconds": first - began}


class _Stopwatch:
    """Adds up the time spent under each label, leaving out the time of nested timed calls."""

    def __init__(self) -> None:
        self.seconds: dict[Label, float] = defaultdict(float)
        self._within = 0.0

    def around(self, label: Label, function: Callable[P, T]) -> Callable[P, T]:
        def timed(*args: P.args, **kwargs: P.kwargs) -> T:
            outer, self._within, began = self._within, 0.0, time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                spent = time.perf_counter() - began
                self.seconds[label] += spent - self._within
                self._within = outer + spent

        return timed


@dataclass(frozen=True, eq=False)
class _Timed(RowWise):
    """It changes no row, so a step with on_error="replace" can fetch its stand-ins past it."""

    watch: _Stopwatch
    label: Label

    def derive(self) -> Traits:
        return self.upstream.traits

    def describe(self) -> str:
        return "timed"

    def project(self, names: Set[str]) -> Op:
        return replace(self, upstream=self.upstream.project(names))

    def change(self, context: Context) -> Callable[[Rows], Rows]:
        return lambda rows: rows

    def bind(self, context: Context) -> Bound:
        bound = self.upstream.bind(context)
        if isinstance(bound, Indexed):
            bound = bound.then(Rows.decoded)  # so that late decoding counts as reading
            return replace(bound, fetch=self.watch.around(self.label, bound.fetch))

        def open_lane(lane: int, pass_: int, cursor: Cursors) -> Reader:
            reader = bound.open(lane, pass_, cursor)
            reader.more = self.watch.around(self.label, reader.more)  # type: ignore[method-assign]
            return reader

        return replace(bound, open=open_lane)


@dataclass(frozen=True, eq=False)
class _TimedChange(RowWise):
    """A step before an indexed pack. That pack calls `change` itself, and binds no step."""

    step: RowWise
    watch: _Stopwatch
    label: Label

    def derive(self) -> Traits:
        return self.step.traits

    def describe(self) -> str:
        return "timed"

    def change(self, context: Context) -> Callable[[Rows], Rows]:
        change = self.watch.around(self.label, self.step.change(context))
        return lambda rows: change(rows.decoded())


def _timed(pipeline: Op, path: SourcePath, watch: _Stopwatch) -> Op:
    op, *rest = pipeline.chain()
    source = "" if not path and isinstance(op, Mix) else name_of(path)
    name = "read" if isinstance(op, Read) else op.explain()
    if isinstance(op, Mix):
        op = replace(op, sources={name: _timed(each, (*path, name), watch) for name, each in op.sources.items()})
    elif (pack := pack_in(rest)) and pack.traits.indexed:
        op, *before = pack._input.chain()
        for each in before:
            assert isinstance(each, Transform)
            if isinstance(each, RowWise) and not isinstance(each, Index | Filtered):
                op = _TimedChange(op, each, watch, (source, each.explain()))
            else:
                op = replace(each, upstream=op)
        op, rest, name = replace(pack, upstream=op), rest[rest.index(pack) + 1 :], f"read and {pack.explain()}"
    op = _Timed(op, watch, (source, name))
    for each in rest:
        assert isinstance(each, Transform)
        op = _Timed(replace(each, upstream=op), watch, (source, each.explain()))
    return op
