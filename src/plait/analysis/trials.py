"""What the planner says of batches by cost and content. No row is read, beyond measuring."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from msgspec.structs import replace

from plait.analysis.batches import WHOLE, batches, planning
from plait.analysis.forecast import Leg, Pace
from plait.core import from_step
from plait.io.progress import progress
from plait.loader.history import Chain, History
from plait.ops.batches.rules import Rules
from plait.recipe.parse import Recipe

_MOST_TRIALS, _MOST_STEPS, _MOST_ROWS = 6, 2000, 300_000
_FEWEST_BUDGETS = 256  # their batches differ widely in rows, so a mean needs many


class _Trial(NamedTuple):
    rows: float  # that a step goes over
    served: float  # the share of those that last="drop" leaves


def pace_of(recipe: Recipe, rules: Rules, history: History, legs: list[Leg]) -> Pace:
    """How many rows a run goes over. The first steps are planned with each of its weights, or with some of many."""
    changes = sorted({0, *(at for chain in history.chains for at, _ in chain.weights if at < legs[-1].stop)})
    chosen = changes[:: -(-len(changes) // _MOST_TRIALS)]
    trials = [(tick, _trial(recipe, rules, history, tick, legs[-1].stop)) for tick in chosen]
    by_leg = [from_step(trials, leg.start)[0][1] for leg in legs]
    rows = accumulate(trial.rows * (leg.stop - leg.start) for leg, trial in zip(legs, by_leg, strict=True))
    row_at = {0: 0} | {leg.stop: round(count) for leg, count in zip(legs, rows, strict=True)}

    def in_rows(chain: Chain) -> Chain:
        sizes = rules.size if isinstance(rules.size, Mapping) and not chain.path else {}  # it then weighs batches
        phases = [(row_at[at], each) for at, each in chain.phases() if at in row_at]
        return replace(chain, weights=[(at, {n: w * sizes.get(n, 1) for n, w in each.items()}) for at, each in phases])

    jumps = [(row_at[at], epoch) for at, epoch in history.jumps if at in row_at]
    by_row = replace(history, chains=list(map(in_rows, history.chains)), jumps=jumps)
    return Pace(by_row, list(row_at.values()), [trial.served for trial in by_leg])


def _trial(recipe: Recipe, rules: Rules, history: History, tick: int, steps: int) -> _Trial:
    """Of a run that has this tick's weights from its start."""
    chains = [
        replace(chain, weights=[(0, from_step(chain.phases(), tick)[0][1])], plan=None) if chain.weights else chain
        for chain in history.chains
    ]
    with recipe.loader(**WHOLE, prefetch=0) as loader:
        loader._begun()
        loader._go_on_with(replace(history, chains=chains, jumps=[], skips=[]))
        stream, steps = batches(planning(loader), steps), min(steps, _MOST_STEPS)
        for step, _ in enumerate(stream, 1):
            is_enough = step % 16 == 0 and (step >= _FEWEST_BUDGETS or not rules.budget)
            if step == steps or (is_enough and loader.stats()["rows"] >= _MOST_ROWS):
                break
        stats = loader.stats()
    rows = stats["rows"] + stats["dropped"]["last_batch_rows"]
    return _Trial(rows / stats["step"], stats["rows"] / rows)


def costs_of(recipe: Recipe, steps: int, world_size: int) -> dict[str, Any] | None:
    """The `costs` that each rank's `stats()` has after so many steps."""
    with recipe.loader(**{**WHOLE, "world_size": world_size}, prefetch=0) as loader:
        with progress("Weighing the batches", steps) as advance:
            for _ in batches(planning(loader), steps):
                advance(1)
        costs = loader.stats()["costs"]
    return costs and {**costs, "steps": steps}
