"""One rank's speed, and the share of its time that each op takes."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, ParamSpec, TypeVar

from plait.analysis.batches import batches, running
from plait.core import Bound, Context, Cursors, Indexed, Late, Op, Reader, RowWise, SourcePath, name_of
from plait.core.changes import Change
from plait.io.progress import progress
from plait.loader.loader import Loader
from plait.plan.form import Form
from plait.recipe.parse import Recipe
from plait.rows import Rows

P = ParamSpec("P")
T = TypeVar("T")
Label = tuple[str, str]  # a source, and one of its ops

_BATCHING = "making batches"


def benchmark(recipe: Recipe, seconds: float, world_size: int) -> dict[str, Any]:
    options: dict[str, Any] = {"rank": 0, "world_size": world_size, "steps": None}
    speed = _speed(recipe.loader(**options), seconds, "Measuring the speed")

    # Without prefetching, only one op works at any moment, so their times add up to the whole.
    watch = _Stopwatch()
    loader = running(recipe.loader(**options, prefetch=0), lambda form: form.rebuilt(partial(_timed, watch, form)))
    watch.around(("", _BATCHING), _speed)(loader, seconds, "Timing each operation")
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


def _timed(watch: _Stopwatch, form: Form, path: SourcePath, old: Op, op: Op) -> Op:
    """A copy of the op, of a subclass that times it. So the other ops treat it as they do the op itself."""
    is_read = old is form.reads.get(path)
    name = "read" if is_read else f"read and {op.explain()}" if getattr(op, "by_index", None) else op.explain()
    timed = partial(watch.around, ("" if not path and path in form.mixes else name_of(path), name))
    base: Any = type(op)

    def change(self: Op, context: Context) -> Change:
        function = timed(base.change(self, context))
        return lambda rows: function(rows.decoded())

    def bind(self: Op, context: Context) -> Bound:
        bound: Bound = base.bind(self, context)
        if bound.late.changes:  # the first fetches the data of references
            bound = replace(bound, late=Late((timed(bound.late.changes[0]), *bound.late.changes[1:])))
        if is_read:  # so that late decoding counts as reading
            bound = bound.then(timed(Rows.decoded))
        if isinstance(bound, Indexed):
            return replace(bound, fetch=timed(bound.fetch))

        def open_lane(lane: int, pass_: int, cursor: Cursors) -> Reader:
            reader = bound.open(lane, pass_, cursor)
            reader.more = timed(reader.more)  # type: ignore[method-assign]
            return reader

        return replace(bound, open=open_lane)

    methods = {"change": change} if isinstance(op, RowWise) else {"bind": bind}
    object.__setattr__(op := copy(op), "__class__", type(base.__name__, (base,), methods))
    return op
