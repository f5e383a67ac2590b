"""Where every rank plans whole global batches: balancing each, taking the rank's part, and counting the costs."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from plait.core.references import OWNER, values_of
from plait.loader.epoch import Epoch
from plait.loader.ranks import Part
from plait.ops.batches.measures import COST, WEIGHT
from plait.ops.batches.reader import Batch
from plait.order.batching import Costs, balanced
from plait.order.grouping import offsets_of
from plait.rows import Rows

# What is added up over the global batches. The first three are in the Budget's unit, and the others in that of balance.
SUMS = ("budget", "cost", "padded_cost", "heaviest_rank", "mean_rank")


def shared_out(epoch: Epoch, rows: Rows, read: list[Part], tick: int) -> tuple[Rows, list[Part], Costs | None]:
    """Gives this rank's rows, its parts, and each step's SUMS.

    `read` says how many of the rows each step has. Where a row stands for a batch, that is one.
    """
    plan, ranks = epoch.stages.plan, epoch.rank.world_size
    assert plan.rules and plan.measures
    if plan.rules.chooses_rows:
        batches: list[Batch] = values_of(rows, OWNER).tolist()
        rows = _rows_of(batches)
        counts, sizes = [len(each.places) for each in batches], [each.size for each in batches]
    else:
        counts, sizes = [part.real for part in read], [epoch.context.batches.size(tick)] * len(read)
    values = plan.measures.of(rows.origins, epoch.context) if plan.rules.budget or plan.rules.balance else {}
    costs, weights = values.get(COST, values.get(WEIGHT)), values.get(WEIGHT, values.get(COST))
    parts, taken, sums = [], [], np.zeros((len(counts), len(SUMS)))
    for step, (start, stop) in enumerate(pairwise(offsets_of(np.array(counts)).tolist())):
        order = np.arange(start, stop)
        if weights is not None and plan.rules.balance and (stop - start) % plan.parts == 0:
            order = order[balanced(weights[start:stop].tolist(), plan.parts)]
        parts.append(epoch.rank.part(sizes[step], 1, stop - start, epoch.last == "pad"))
        taken.append(order[parts[-1].positions])
        if costs is not None and weights is not None:
            slots = sizes[step] if epoch.last == "pad" else stop - start
            amount = plan.rules.budget.amount if plan.rules.budget else 0
            sums[step] = (
                amount,
                costs[order].sum(),
                len(order) * costs[order].max(),
                *_loads(weights[order], slots, ranks),
            )
    return rows.take(np.concatenate(taken)), parts, None if costs is None else sums


def _rows_of(batches: list[Batch]) -> Rows:
    """Those of one window are taken together."""
    starts = [at for at, each in enumerate(batches) if not at or each.rows is not batches[at - 1].rows]
    runs = (batches[start:stop] for start, stop in pairwise([*starts, len(batches)]))
    return Rows.concat([run[0].rows.take(np.concatenate([each.places for each in run])) for run in runs])


def _loads(costs: Costs, slots: int, ranks: int) -> tuple[float, float]:
    """The heaviest rank's cost, and the mean."""
    totals = np.append(0, costs.cumsum())[np.minimum(np.arange(ranks + 1) * slots // ranks, len(costs))]
    return float(np.diff(totals).max()), float(totals[-1] / ranks)
