"""One page of charts on a run, from its plan and from reading its first steps."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from plait.analysis.batches import WHOLE, batches, planning
from plait.analysis.peek import decoded_rows
from plait.analysis.plan import outlook_of
from plait.analysis.report.page import Order, Trial, page
from plait.core import name_of
from plait.io.progress import progress
from plait.loader.loader import Loader
from plait.order.hashing import key_of, permutation
from plait.plan.form import Form
from plait.recipe.parse import Recipe
from plait.tools.pad import Pad

_DOTS = 1500  # for each source
_PARTS = 100  # of the run, in each of which the mixture is worked out


def report_of(recipe: Recipe, steps: int, world_size: int) -> tuple[str, dict[str, Any]]:
    """The page's HTML, and the figures behind it."""
    outlook, pad = outlook_of(recipe, steps, world_size, _PARTS), recipe.options.get("collate")
    with recipe.loader(**{**WHOLE, "collate": pad if isinstance(pad, Pad) else None}) as loader:
        order = _order(loader, outlook.read_steps, "Reading")
        stats, form = loader.stats(), loader._position.epoch.form
    wasted = {name: _wasted(form, stats, kind) for name, kind in (("padding", "padded"), ("dropped", "dropped"))}
    if outlook.planned_steps > outlook.read_steps:
        with planning(recipe.loader(**WHOLE)) as loader:
            order = _order(loader, outlook.planned_steps, "Planning")
    trial = Trial(outlook.read_steps, stats, wasted)
    html = page(recipe.where.file.name, outlook, trial, order, decoded_rows(recipe, 0))
    return html, {"plan": outlook.summary, "steps_read": trial.steps, "stats": stats}


def _order(loader: Loader, steps: int, description: str) -> Order:
    """Goes through the run's first steps, noting the last document that starts in each row."""
    seen, documents, rows = defaultdict(list), [], []
    with progress(description, steps) as advance:
        for step, _ in enumerate(batches(loader, steps)):
            chunk, done = loader._position.served.chunk, loader._position.served.steps
            assert chunk is not None
            pieces = chunk.origins.slice(*chunk.bounds[done - 1 : done + 1])
            last = np.cumsum(pieces.counts()) - 1
            documents.append(float(pieces.counts().mean()))
            rows.append(float(chunk.parts[done - 1].real))
            last = last[pieces.start[last] <= 0]
            for source, row in zip(pieces.source[last].tolist(), pieces.row[last].tolist(), strict=True):
                seen[chunk.epoch.context.sources[source][0]].append((step, row))
            advance(1)

    positions, form = {}, loader._position.epoch.form
    for path, read in form.reads.items():
        if points := seen[path]:
            chosen = [points[index] for index in np.sort(permutation(key_of("dots"), len(points))[:_DOTS])]
            low, high = read.start, read.stop
            if read.index:  # start and stop then count only the kept rows, while origins count all
                low, high = read.extent.starts[[read.extent.blocks.start, read.extent.blocks.stop]].tolist()
            positions[name_of(path)] = [(step, (row - low) / (high - low)) for step, row in chosen]
    is_planned = bool(loader._position.epoch.history.batches)
    return Order(steps, positions, documents if form.root.traits.packed else [], rows if is_planned else [])


def _wasted(form: Form, stats: dict[str, Any], kind: str) -> int:
    """What is known in advance stands in `stats()` for all the data. Only the share of the steps read is wanted."""
    tokens: float = stats[kind]["tokens"]
    for path, chain in form.chains.items():
        for op in chain:
            if known := op.losses().get(f"{kind}_tokens"):
                tokens += known * (stats["sources"][name_of(path)]["passes"] / op.passes(path, 1)[path] - 1)
    return round(tokens)
