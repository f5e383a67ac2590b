"""`plait report`."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from plait.analysis.batches import WHOLE, batch_at, batches
from plait.analysis.peek import decoded_rows
from plait.analysis.plan import plan_of
from plait.analysis.probes import Tap, leaves
from plait.analysis.report.page import Trial, page
from plait.cli.options import Imports, Json, RecipePath, Steps, open_recipe, run_length
from plait.cli.terminal import emit, progress, save, say
from plait.core.context import Context, name_of
from plait.dataset import Dataset
from plait.loader.loader import Loader
from plait.order.hashing import key_of, permutation
from plait.recipe.parse import Recipe
from plait.rows.buffers import to_arrow
from plait.rows.columns import ArrowColumn
from plait.rows.table import ROW, SOURCE, START, Rows
from plait.steps.read import Read
from plait.tools.pad import Pad

_ORIGIN = ("\0source", "\0row")  # column names that no file has
_DOTS = 1500  # for each source


def report(
    recipe: RecipePath,
    steps: Steps = None,
    out: Annotated[Path, typer.Option(help="Where to write the page.")] = Path("report.html"),
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Write one self-contained page of charts on what a run will train on."""
    parsed = open_recipe(recipe, imports)
    plan = plan_of(parsed, run_length(parsed, steps))
    trial = _trial(parsed, plan.cheap_steps)
    samples = decoded_rows(parsed, *batch_at(parsed, 0, []))
    save(out, page(recipe.name, parsed.dataset._step, plan, trial, samples))
    if as_json:
        emit({"out": str(out), "plan": plan.summary, "steps_read": trial.steps, "stats": trial.stats})
    else:
        say(f"Wrote {out}")


def _trial(recipe: Recipe, steps: int) -> Trial:
    """Reads the run's first steps, noting the last document that starts in each row."""
    root = recipe.dataset._step
    names: dict[int, str] = {}

    def with_origins(context: Context, rows: Rows) -> Rows:
        names.update(enumerate(name_of(path) for path, _ in context.sources))
        last = rows.origins.fields[0][np.cumsum(rows.origins.counts()) - 1]
        origins = last[:, SOURCE].copy(), np.where(last[:, START] <= 0, last[:, ROW], -1)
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
    for path, first in leaves(root).items():
        if isinstance(first, Read) and (points := seen[name_of(path)]):
            chosen = [points[index] for index in np.sort(permutation(key_of("dots"), len(points))[:_DOTS])]
            positions[name_of(path)] = [
                (step, (row - first.start) / (first.stop - first.start)) for step, row in chosen
            ]
    return Trial(steps, stats, positions)
