"""Taking a pipeline apart, and putting it together again with steps that watch it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from plait.core.context import Context, SourcePath
from plait.core.step import Columns, RowWise, Step, Transform
from plait.rows.table import Rows
from plait.sources.base import Source
from plait.steps.buffer import BufferedShuffle, GroupByLength
from plait.steps.mix import Mix
from plait.steps.mix.draws import MixOptions
from plait.steps.read import Read
from plait.steps.repeat import Repeat

Watch = Callable[[Step, Step], Step]  # (the pipeline so far, the next step) -> the first, perhaps with a Tap


@dataclass(frozen=True, eq=False)
class Tap(RowWise):
    """Shows rows to a function. If that returns rows, they go on in their place."""

    see: Callable[[Context, Rows], Rows | None]

    def columns(self) -> Columns | None:
        return self.upstream.traits.columns

    def describe(self) -> str:
        return "tap"

    def change(self, context: Context) -> Callable[[Rows], Rows]:
        return partial(self._seen, context)

    def _seen(self, context: Context, rows: Rows) -> Rows:
        return self.see(context, rows) or rows


def leaves(root: Step) -> dict[SourcePath, Step]:
    """The first step of each source."""
    return {path: chain[0] for path, chain in root.walk() if not isinstance(chain[0], Mix)}


def lineage(root: Step, path: SourcePath) -> list[Step]:
    """The steps that a source's rows go through, from reading them to the last, the mixes included."""
    chain = root.chain()
    return [*lineage(chain[0].branches()[path[0]], path[1:]), *chain] if path else chain


def alone(rows: Source, path: SourcePath, steps: Sequence[Step], watch: Watch = lambda step, _: step) -> Step:
    """Some rows of a source, going once through these later steps of its lineage, with no other source."""
    step: Step = Read.whole(rows)
    names = list(path)
    for each in steps:
        step = watch(step, each)
        if isinstance(each, Mix):
            name = names.pop()
            step = Mix({name: step}, [(0, {name: 1.0})], MixOptions(), each.label)
        elif isinstance(each, Transform) and not isinstance(each, Repeat | BufferedShuffle | GroupByLength):
            step = replace(each, upstream=step)
    return step
