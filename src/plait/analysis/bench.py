"""`plait bench`."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, ParamSpec, TypeVar

import typer

from plait.analysis.batches import batches
from plait.cli.options import Imports, Json, RecipePath, WorldSize, open_recipe
from plait.cli.terminal import emit, progress, say, table
from plait.core.context import Context, SourcePath, name_of
from plait.core.protocols import Bound, Cursors, Indexed, Reader
from plait.core.step import Step, Traits, Transform
from plait.dataset import Dataset
from plait.loader.loader import Loader
from plait.steps.mix import Mix
from plait.steps.read import Read

P = ParamSpec("P")
T = TypeVar("T")
Label = tuple[str, str]  # a source, and one of its steps

_SHOWN = 12
_BATCHING = "making batches"


def bench(
    recipe: RecipePath,
    seconds: Annotated[float, typer.Option(min=0.01, help="How long to run, for each of two measures.")] = 4.0,
    world_size: WorldSize = 1,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Measure one rank's speed, and find the step that limits it."""
    parsed = open_recipe(recipe, imports)
    options: dict[str, Any] = {"rank": 0, "world_size": world_size, "steps": None}
    speed = _speed(parsed.loader(**options), seconds, "Measuring the speed")

    # With no threads ahead of the caller, each moment belongs to one step.
    watch = _Stopwatch()
    timed = Dataset(_timed(parsed.dataset._step, (), watch))
    loader = Loader(timed, **{**parsed.options, **options, "prefetch": 0})
    watch.around(("", _BATCHING), _speed)(loader, seconds, "Timing each step")
    whole = sum(watch.seconds.values())
    steps = [
        {"source": source or None, "step": step, "share": spent / whole}
        for (source, step), spent in sorted(watch.seconds.items(), key=lambda item: -item[1])
    ]
    by_kind: dict[str, float] = defaultdict(float)
    for (_, step), spent in watch.seconds.items():
        by_kind[step] += spent / whole
    limit = max(by_kind, key=by_kind.__getitem__)
    if as_json:
        return emit({**speed, "limit": limit, "steps": steps})
    units = [unit for unit in ("batches", "rows", "tokens") if speed[f"{unit}_per_second"]]
    rates = ", ".join(f"{speed[f'{unit}_per_second']:,.0f} {unit}/s" for unit in units)
    say(f"Rank 0 of {world_size}: {rates}; the first batch after {speed['first_batch_seconds']:.2f} s", "bold")
    table(["source", "step", ">time"], ([e["source"], e["step"], f"{e['share']:.1%}"] for e in steps[:_SHOWN]))
    say(f"The limit is {limit}, with {by_kind[limit]:.0%} of the time.")


def _speed(loader: Loader, seconds: float, doing: str) -> dict[str, float]:
    with loader, progress(doing, seconds) as advance:
        stream, began = batches(loader, 2**40), time.perf_counter()
        next(stream)
        first = shown = now = time.perf_counter()
        for span in (seconds / 3, seconds * 2 / 3):  # reading ahead grows with use, so a third is warming up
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
    """Gives each label its own time, without that of the calls within it."""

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
class _Timed(Transform):
    watch: _Stopwatch
    label: Label

    def derive(self) -> Traits:
        return self.upstream.traits

    def describe(self) -> str:
        return "timed"

    def bind(self, context: Context) -> Bound:
        bound = self.upstream.bind(context)
        if isinstance(bound, Indexed):
            return replace(bound, fetch=self.watch.around(self.label, bound.fetch))

        def open_lane(lane: int, pass_: int, cursor: Cursors) -> Reader:
            reader = bound.open(lane, pass_, cursor)
            reader.more = self.watch.around(self.label, reader.more)  # type: ignore[method-assign]
            return reader

        return replace(bound, open=open_lane)


def _timed(pipeline: Step, path: SourcePath, watch: _Stopwatch) -> Step:
    step, *rest = pipeline.chain()
    source = "" if not path and isinstance(step, Mix) else name_of(path)
    if isinstance(step, Mix):
        step = replace(step, sources={name: _timed(each, (*path, name), watch) for name, each in step.sources.items()})
    step = _Timed(step, watch, (source, "read" if isinstance(step, Read) else step.explain()))
    for each in rest:
        assert isinstance(each, Transform)
        step = _Timed(replace(each, upstream=step), watch, (source, each.explain()))
    return step
