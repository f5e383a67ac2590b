"""One page of charts on a run, from its plan and from reading its first steps."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from plait.analysis.batches import WHOLE, batches
from plait.analysis.peek import decoded_rows
from plait.analysis.plan import plan_of
from plait.analysis.probes import Tap, lineages
from plait.analysis.report.page import Trial, page
from plait.core import Context, Step, name_of
from plait.dataset import Dataset
from plait.io.progress import progress
from plait.loader.loader import Loader
from plait.order.hashing import key_of, permutation
from plait.recipe.parse import Recipe
from plait.rows import ArrowColumn, Rows
from plait.rows.buffers import to_arrow
from plait.steps.read import Read
from plait.tools.pad import Pad

_ORIGIN = ("\0source", "\0row")  # column names that no file has
_DOTS = 1500  # for each source


def report_of(recipe: Recipe, steps: int) -> tuple[str, dict[str, Any]]:
    """The page's HTML, and the figures behind it."""
    plan = plan_of(recipe, steps)
    trial = _trial(recipe, plan.cheap_steps)
    html = page(recipe.where.file.name, recipe.dataset._step, plan, trial, decoded_rows(recipe, 0))
    return html, {"plan": plan.summary, "steps_read": trial.steps, "stats": trial.stats}


def _trial(recipe: Recipe, steps: int) -> Trial:
    """Reads the run's first steps, noting the last document that starts in each row."""
    root = recipe.dataset._step
    names: dict[int, str] = {}

    def with_origins(context: Context, rows: Rows) -> Rows:
        names.update(enumerate(name_of(path) for path, _ in context.sources))
        pieces, last = rows.origins, np.cumsum(rows.origins.counts()) - 1
        origins = pieces.source[last], np.where(pieces.start[last] <= 0, pieces.row[last], -1)
        return rows.with_columns(
            {name: ArrowColumn(to_arrow(each)) for name, each in zip(_ORIGIN, origins, strict=True)}
        )

    pad = recipe.options.get("collate")
    options: dict[str, Any] = {
        **recipe.options,
        **WHOLE,
        "format": "numpy",
        "collate": pad if isinstance(pad, Pad) else None,
    }
    seen = defaultdict(list)
    with Loader(Dataset(Tap(root, with_origins)), **options) as loader, progress("Reading", steps) as advance:
        for step, batch in enumerate(batches(loader, steps)):
            for source, row in zip(*(batch[name].tolist() for name in _ORIGIN), strict=True):
                if row >= 0:
                    seen[names[source]].append((step, row))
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


def _wasted(root: Step, stats: dict[str, Any], kind: str) -> int:
    """What is known in advance stands in `stats()` for all the data. Only the share of the steps read is wanted."""
    tokens: float = stats[kind]["tokens"]
    for path, chain in root.walk():
        for step in chain:
            if known := step.losses().get(f"{kind}_tokens"):
                tokens += known * (stats["sources"][name_of(path)]["passes"] / step.passes(path, 1)[path] - 1)
    return round(tokens)
