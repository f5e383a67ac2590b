"""What an indexed pipeline has served by a step. It follows from the step alone, so nothing is read."""

from __future__ import annotations

from collections import defaultdict
from itertools import pairwise

from plait.analysis.batches import WHOLE
from plait.analysis.lengths import pack_in, row_length, tokens_in_a_pass
from plait.analysis.probes import lineages
from plait.core import Op, SourcePath
from plait.loader.loader import Loader
from plait.ops.mix import Mix
from plait.ops.repeat import Repeat
from plait.recipe.parse import Recipe

Figures = dict[str, float]  # by their keys in a plan


def exact_figures(recipe: Recipe, steps: int) -> dict[SourcePath, Figures]:
    """Each source's figures, without those that cannot be known."""
    root = recipe.dataset._op
    with recipe.loader(**WHOLE) as loader:
        history = loader._position.epoch.history
        if any(tick for chain in history.chains for tick, _ in chain.excluded):
            return {}
        if history.skips or history.lengths:
            return _leg_by_leg(loader, steps) if root.traits.endless and not history.jumps else {}
        loader.seek(steps)
        epoch, passes = loader._position.epoch, loader._position.passes()
    mixes = [(first.options, rest) for _, (first, *rest) in root.walk() if isinstance(first, Mix)]
    dropped = epoch.number > 0 and epoch.last == "drop" and epoch.short_rows > 0
    # The loader takes each epoch, and each pass of a repeated mix, to be like the one that it has at hand.
    by_chance = [rest for options, rest in mixes if options.method == "random" or options.per == "batch"]
    repeated = any(isinstance(op, Repeat) for rest in by_chance for op in rest)
    if repeated or (by_chance and dropped) or (epoch.number and any(len(each.weights) > 1 for each in history.chains)):
        return {}
    # In the middle of a mix, one lane may be a row or two further into a source than another.
    at_end = steps == epoch.start and all(options.until == "all" for options, _ in mixes)
    in_order = not dropped and (at_end or not mixes)
    lanes = epoch.context.lanes
    return {path: _figures(lineage, passes[path], lanes, in_order) for path, lineage in lineages(root).items()}


def _leg_by_leg(loader: Loader, steps: int) -> dict[SourcePath, Figures]:
    """Adds up the steps between one skip or change of length and the next."""
    history = loader._position.epoch.history
    changes = {*(step for step, _ in history.skips), *(history.step_at(tick) for tick, _ in history.lengths)}
    sums: dict[SourcePath, Figures] = defaultdict(dict)
    for start, stop in pairwise(sorted({0, steps, *(step for step in changes if step < steps)})):
        loader.seek(start)
        first = loader._position.onward()[0]
        loader.seek(stop)
        before, after = first.passes(), loader._position.passes()
        for path, lineage in lineages(first.epoch.pipeline).items():
            figures = _figures(lineage, after[path] - before[path], history.lanes, in_order=False)
            summed = {
                key: value + sums[path].get(key, 0) for key, value in figures.items() if not start or key in sums[path]
            }
            sums[path] = summed | dict.fromkeys(("passes", "fastest_lane_passes"), round(after[path], 9))
    return sums


def _figures(lineage: list[Op], passes: float, lanes: int, in_order: bool) -> Figures:
    """`in_order` says that the rows served are the source's first ones, without a gap."""
    figures = dict.fromkeys(("passes", "fastest_lane_passes"), round(passes, 9))
    if not passes:
        return figures | dict.fromkeys(("rows", "documents", "tokens"), 0)
    pack, length = pack_in(lineage), row_length(lineage)
    if pack is None or (totals := pack.totals) is None:
        size, tokens = lineage[0].traits.size or 0, tokens_in_a_pass(lineage)
        rows = round(passes * size)
        if length is not None:
            figures["tokens"] = rows * length
        elif tokens is not None and in_order and rows % size == 0:
            figures["tokens"] = rows // size * tokens
        return figures | {"rows": rows, "documents": rows}

    length, padding = pack.packer.length, totals.losses["padded_tokens"]
    rows = round(passes * (totals.rows / totals.times if totals.rows and totals.times else totals.tokens / length))
    whole, rest = divmod(rows, totals.rows or 1)
    if not padding or (in_order and rest <= max(0, (totals.rows or 0) - lanes)):  # the padded row ends the last lane
        figures["tokens"] = rows * length - whole * padding
    return figures | {"rows": rows}
