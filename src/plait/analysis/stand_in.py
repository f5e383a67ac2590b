"""An indexed stand-in for a streaming run, so that the loader can say at once how far any step has come.

Each source becomes as many blank rows as its sample says that it gives. The real mixes then draw from those.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from plait.analysis.sampling import Sample
from plait.core import Context, Indexed, Op, SourcePath, Traits, from_step
from plait.loader.epoch import Epoch
from plait.loader.history import Chain, History
from plait.loader.stages import Stages
from plait.loader.stats import Passes
from plait.ops.mix import Mix
from plait.ops.mix.mixing import MixOptions
from plait.ops.repeat import Repeat
from plait.plan.form import Form
from plait.rows.table import NO_ROWS

_FAR = 2**56  # rows
_POINTS = 1000  # at which a mix is asked how far its sources are


@dataclass(frozen=True, eq=False)
class _Blank(Op):
    """It has no data. After each number of `rows`, it has `made` the matching passes over its sources."""

    rows: list[float]
    made: list[Passes]
    endless: bool

    def derive(self) -> Traits:
        is_endless = self.endless and self.rows[-1] > 0
        return Traits({}, 0, None if is_endless else round(self.rows[-1]), is_endless)

    def describe(self) -> str:
        return "blank"

    def bind(self, context: Context) -> Indexed:
        curves = {path: np.array([each[path] for each in self.made]) for path in self.made[0]}
        context.sources.extend((path, self) for path in curves)  # type: ignore[misc]

        def progress(rows: float) -> Passes:
            rows = self.rows[-1] if rows == self.traits.size else rows  # the size is rounded
            return {path: float(np.interp(rows, self.rows, curve)) if rows else 0.0 for path, curve in curves.items()}

        return Indexed(self.traits.size, lambda _: NO_ROWS, progress)


def stand_in(epoch: Epoch, history: History, samples: Mapping[SourcePath, Sample]) -> Epoch:
    """If the length of rows changes, each blank row stands for one token, and longer rows make a larger batch."""
    form = epoch.stages.plan.form
    lengths = history.lengths or [(0, 1)]
    weights = {chain.path: chain.phases() for chain in history.chains if chain.path in form.mixes}

    def given(passes: Passes, depth: int, unit: str = "rows") -> float:
        return lengths[0][1] * sum(count * samples[leaf].flows[depth].get(unit, 0) for leaf, count in passes.items())

    def progress(op: Op, path: SourcePath, points: int) -> list[Passes]:
        """At ever larger distances from its start, up to its end."""
        bound = op.bind(Context(epoch.runtime, path=path))
        assert isinstance(bound, Indexed)
        size = _FAR if bound.size is None else bound.size
        return [bound.progress(rows) for rows in (0, *np.geomspace(1, size + 1, points)[1:-1], size)]

    def mean_length(op: Op, path: SourcePath) -> float:
        passes = progress(op, path, 0)[-1]
        return max(1, given(passes, len(path), "tokens") / max(1, given(passes, len(path))))

    def blank(path: SourcePath) -> Op:
        (head, *rest), depth = form.chains[path], len(path)
        times = [op.times for op in rest if isinstance(op, Repeat)]
        if not isinstance(head, Mix):
            is_endless = None in times or head.traits.size is None  # an iterable may never end
            passes = {path: float(_FAR if is_endless else math.prod(filter(None, times)))}
            return _Blank([0, given(passes, depth)], [{path: 0}, passes], is_endless)
        sources = {name: blank((*path, name)) for name in head.sources}
        is_by_tokens = head.options.by == "tokens"
        costs = {name: mean_length(op, (*path, name)) if is_by_tokens else 1 for name, op in sources.items()}
        weights[path] = [(at, {name: each.get(name, 0) / costs[name] for name in costs}) for at, each in weights[path]]
        op: Op = Mix(sources, weights[path], MixOptions(until=head.options.until), None)
        for count in times:
            op = op if op.traits.endless else Repeat(op, count)
        once = {leaf: 1.0 for leaf, _ in head.walk(path) if leaf in samples}
        if given(once, depth) == given(once, depth + 1):
            return op
        curve = progress(op, path, _POINTS)  # a filter or a pack follows the mix, whose weights therefore never change
        return _Blank([given(each, depth) for each in curve], curve, op.traits.endless)

    stages = Stages(replace(epoch.stages.plan, form=Form(blank(())), rules=None))
    ticks = sorted({at for at, _ in history.batch_sizes + lengths})
    sizes = [(at, from_step(history.batch_sizes, at)[0][1] * from_step(lengths, at)[0][1]) for at in ticks]
    chains = [Chain(path, "", weights=list(weights[path])) for path in stages.plan.form.mixes]
    history = History(history.seed, 1, sizes, chains, history.drop_last, history.jumps, order=history.order)
    return replace(epoch, stages=stages, history=history)
