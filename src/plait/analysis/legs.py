"""A run as its schedules and its state describe it, cut wherever something changes."""

from __future__ import annotations

from typing import NamedTuple

from plait.analysis.batches import WHOLE
from plait.core import SourcePath, from_step, name_of
from plait.errors import StateError
from plait.recipe.parse import Recipe
from plait.sources.row_set import RowSet


class Leg(NamedTuple):
    start: int  # a step
    batches: int
    skipped: bool  # its batches come before that step, and are not served
    size: int
    growth: float  # its rows' length over the first
    weights: dict[SourcePath, dict[str, float]]
    excluded: dict[SourcePath, int]  # rows


def legs_of(recipe: Recipe, steps: int) -> list[Leg]:
    with recipe.loader(**WHOLE) as loader:
        history = loader._position.epoch.history
    present = dict(recipe.dataset._op.walk())
    weights = {chain.path: chain.phases() for chain in history.chains if chain.weights and chain.path in present}
    excluded = {
        chain.path: [(tick, len(RowSet.parse(rows))) for tick, rows in chain.excluded] for chain in history.chains
    }
    end, lengths = history.tick_at(steps), history.lengths or [(0, 1)]
    ticks = {*dict(history.batch_sizes), *history.stages(), *(tick for each in weights.values() for tick, _ in each)}
    ticks |= {history.tick_at(step) + each for step, count in history.skips for each in (0, count)}
    starts = sorted(tick for tick in ticks if tick < end)
    legs = [
        Leg(
            history.step_at(tick),
            stop - tick,
            history.after_skip(tick) > tick,
            from_step(history.batch_sizes, tick)[0][1],
            from_step(lengths, tick)[0][1] / lengths[0][1],
            {path: from_step(phases, tick)[0][1] for path, phases in weights.items()},
            {path: sum(rows for at, rows in each if at <= tick) for path, each in excluded.items()},
        )
        for tick, stop in zip(starts, [*starts[1:], end], strict=True)
    ]
    drawn = {(*path, name) for leg in legs for path, each in leg.weights.items() for name in each if each[name]}
    if missing := drawn - present.keys():
        raise StateError(f"This run had rows of {name_of(min(missing))!r}. Put it back in the recipe, with weight 0.")
    return legs
