"""Refusing, before the first batch, measured data of which the batches that were asked for cannot be made."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from plait.core import SourcePath, name_of
from plait.errors import DataError, located, suggest, wrong
from plait.ops.batches.measures import COST, KEY, Measures, SourceMeasures
from plait.ops.batches.rules import Budget, Rules
from plait.ops.batches.windows import MOST_WAITING
from plait.ops.repeat import Repeat
from plait.order.hashing import Ints, Keys
from plait.plan.form import Form

_MOST_COUNTED = 2**21  # rows of a source. Of a larger one, the values of evenly spread blocks are counted.


def check_feasible(form: Form, measures: Measures, rules: Rules, parts: int) -> None:
    for source in measures.sources.values() if rules.budget else ():
        assert rules.budget
        _check_costs(source, rules.budget, parts)
    if not rules.distinct or rules.budget:
        return
    found = {column for each in measures.sources.values() for name, column in each.columns.items() if KEY in name}
    if rules.distinct is True and not found:
        raise wrong(
            "distinct", "distinct=True goes by the columns of text, and these rows have none. Name the columns."
        )
    if rules.distinct is not True and (lacking := set(rules.distinct) - found):
        known = suggest(min(lacking), form.root.traits.columns or ())
        raise wrong("distinct", f"distinct names {min(lacking)!r}, which the rows lack. {known}")
    by_source = () in form.mixes and form.mixes[()].options.per == "batch"
    together = defaultdict[str, list[SourcePath]](list)
    for path in filter(form.is_drawn, measures.sources):
        together[path[0] if by_source else ""].append(path)
    for name, paths in together.items():
        size = rules.size[name] if isinstance(rules.size, Mapping) else rules.size
        assert isinstance(size, int)
        _check_values(form, {path: measures.sources[path] for path in paths}, size)


def _check_costs(source: SourceMeasures, budget: Budget, parts: int) -> None:
    for rows, values in source.blocks():
        if values and len(over := np.flatnonzero(values[COST] > budget.amount / parts)):
            (place,) = source.read.source.places([int(rows[over[0]])])
            raise located(DataError, place, too_dear(values[COST][over[0]], budget, parts))


def too_dear(cost: float, budget: Budget, parts: int) -> str:
    share = f", over {parts} lanes," if parts > 1 else ""
    return (
        f"its {budget.by!r} costs {cost:,.10g}, but the Budget of {budget.amount:,.10g}{share} leaves a row at "
        f"most {budget.amount / parts:,.10g}. Filter out or cut such rows, or raise the Budget."
    )


class _Counted(NamedTuple):
    path: SourcePath
    rows: Ints
    keys: Keys  # [rows, columns], with 0 where a row has a value a second time
    scale: float  # the rows of a pass that each stands for


def _counted(path: SourcePath, source: SourceMeasures) -> _Counted:
    step = 1 + (source.read.stop - source.read.start) // _MOST_COUNTED
    blocks, names = list(source.blocks(step)), [name for name in source.columns if name.startswith(KEY)]
    rows = np.concatenate([np.empty(0, np.int64), *(rows for rows, _ in blocks)])
    keys = np.zeros((len(rows), len(names)), np.uint64)
    for at, name in enumerate(names):
        keys[:, at] = np.concatenate([values[name] for _, values in blocks])
        keys[(keys[:, :at] == keys[:, at, None]).any(axis=1), at] = 0
    return _Counted(path, rows, keys, len(source.read.extent.blocks) / max(1, len(blocks)))


def _check_values(form: Form, sources: Mapping[SourcePath, SourceMeasures], size: int) -> None:
    """Of sources whose rows share batches. A value is served once a batch, so one that comes more often piles up."""
    endless = [path for path in sources if any(isinstance(op, Repeat) and not op.times for op in form.lineage(path))]
    counted = [each for path in endless or sources if len((each := _counted(path, sources[path])).rows)]
    weights = [(_share(form, each.path) or 1e-12) / len(each.rows) if endless else each.scale for each in counted]
    keys = np.concatenate([np.empty(0, np.uint64), *(each.keys.ravel() for each in counted)])
    if not keys.any():
        return
    if not endless and len(sources) < len(form.sources):  # of one source alone, the first window shows it
        _check_variety(counted, sources, size)
    values, which = np.unique(keys, return_inverse=True)
    amounts = np.bincount(which, np.repeat(weights, [each.keys.size for each in counted])) * (values > 0)
    total = sum(weight * len(each.rows) for weight, each in zip(weights, counted, strict=True))
    if (most := amounts.max()) <= total / size * (1 + 1e-9) + (0 if endless else MOST_WAITING):
        return
    example = next(each for each in counted if (each.keys == values[amounts.argmax()]).any())
    row, column = np.argwhere(example.keys == values[amounts.argmax()])[0]
    source = sources[example.path]
    (place,) = source.read.source.places([int(example.rows[row])])
    name = [each for key, each in source.columns.items() if key.startswith(KEY)][column]
    raise located(
        DataError,
        place,
        f"its value of {name!r} is in {most / total:.2%} of the rows, and only one row in a batch of {size:,} may have "
        f"it. Use batches of at most {int(total / most * (1 + 1e-9)):,} rows, filter out such rows, or leave the "
        "column out of distinct.",
    )


def _check_variety(counted: list[_Counted], sources: Mapping[SourcePath, SourceMeasures], size: int) -> None:
    """A batch needs as many values in a column as it has rows. Without them, finite data would be all short batches."""
    if len(counted) > 1 or counted[0].scale > 1 or len((only := counted[0]).rows) < size:
        return
    names = [column for name, column in sources[only.path].columns.items() if name.startswith(KEY)]
    for name, keys in zip(names, only.keys.T, strict=True):
        if (found := len(np.unique(keys[keys > 0])) + int((keys == 0).sum())) < size:
            raise DataError(
                f"{name_of(only.path)!r} has only {found:,} different values in {name!r}, so no batch can be filled "
                f"with {size:,} rows that differ. Use a batch size of at most {found:,}, or leave it out of distinct."
            )


def _share(form: Form, path: SourcePath) -> float:
    share = 1.0
    for depth, name in enumerate(path):
        weights = form.mixes[path[:depth]].phases[-1][1]
        share *= weights[name] / sum(weights.values())
    return share
