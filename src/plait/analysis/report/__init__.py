"""One page of charts on a run, from its plan and from reading its first steps."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from plait.analysis.batches import WHOLE, batches
from plait.analysis.peek import decoded_rows
from plait.analysis.plan import plan_of
from plait.analysis.probes import lineages
from plait.analysis.report.page import Trial, page
from plait.core import Op, name_of
from plait.io.progress import progress
from plait.ops.read import Read
from plait.order.hashing import key_of, permutation
from plait.recipe.parse import Recipe
from plait.tools.pad import Pad

_DOTS = 1500  # for each source


def report_of(recipe: Recipe, steps: int) -> tuple[str, dict[str, Any]]:
    """The page's HTML, and the figures behind it."""
    plan = plan_of(recipe, steps)
    trial = _trial(recipe, plan.cheap_steps)
    html = page(recipe.where.file.name, recipe.dataset._op, plan, trial, decoded_rows(recipe, 0))
    return html, {"plan": plan.summary, "steps_read": trial.steps, "stats": trial.stats}


def _trial(recipe: Recipe, steps: int) -> Trial:
    """Reads the run's first steps, noting the last document that starts in each row."""
    root = recipe.dataset._op
    pad, seen = recipe.options.get("collate"), defaultdict(list)
    options = {**WHOLE, "collate": pad if isinstance(pad, Pad) else None}
    with recipe.loader(**options) as loader, progress("Reading", steps) as advance:
        for step, _ in enumerate(batches(loader, steps)):
            chunk, done = loader._position.served.chunk, loader._position.served.steps
            assert chunk is not None
            pieces = chunk.origins.slice(*chunk.bounds[done - 1 : done + 1])
            last = np.cumsum(pieces.counts()) - 1
            last = last[pieces.start[last] <= 0]
            for source, row in zip(pieces.source[last].tolist(), pieces.row[last].tolist(), strict=True):
                seen[name_of(chunk.epoch.context.sources[source][0])].append((step, row))
            advance(1)
        stats = loader.stats()

    positions = {}
    for path, (first, *_) in lineages(root).items():
        if isinstance(first, Read) and (points := seen[name_of(path)]):
            chosen = [points[index] for index in np.sort(permutation(key_of("dots"), len(points))[:_DOTS])]
            low, high = first.start, first.stop
            if first.index:  # then those count the kept rows, and origins count all
                low, high = first.extent.starts[[first.extent.blocks.start, first.extent.blocks.stop]].tolist()
            positions[name_of(path)] = [(step, (row - low) / (high - low)) for step, row in chosen]
    wasted = {name: _wasted(root, stats, kind) for name, kind in (("padding", "padded"), ("dropped", "dropped"))}
    return Trial(steps, stats, positions, wasted)


def _wasted(root: Op, stats: dict[str, Any], kind: str) -> int:
    """What is known in advance stands in `stats()` for all the data. Only the share of the steps read is wanted."""
    tokens: float = stats[kind]["tokens"]
    for path, chain in root.walk():
        for op in chain:
            if known := op.losses().get(f"{kind}_tokens"):
                tokens += known * (stats["sources"][name_of(path)]["passes"] / op.passes(path, 1)[path] - 1)
    return round(tokens)
