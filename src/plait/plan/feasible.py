"""Refusing, before the first batch, measured data of which the batches that were asked for cannot be made."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple, NoReturn

import numpy as np

from plait.core import SourcePath, name_of
from plait.errors import DataError, located, suggest, wrong
from plait.ops.batches.measures import COST, KEY, Measures, SourceMeasures
from plait.ops.batches.rules import Budget, Rules
from plait.ops.batches.windows import MOST_WAITING
from plait.ops.repeat import Repeat
from plait.order.batching import Costs, FirstFit
from plait.order.hashing import Ints, Keys
from plait.plan.form import Form
from plait.sources.base import Place

_MOST_COUNTED = 2**21  # rows of a source. Of a larger one, the values of evenly spread blocks are counted.


def check_feasible(form: Form, measures: Measures, rules: Rules, parts: int) -> list[CommonValues]:
    if rules.budget:
        for source in measures.sources.values():
            _check_costs(source, rules.budget, parts)
    if not rules.distinct:
        return []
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
    for path in measures.sources:
        together[path[0] if by_source else ""].append(path)
    commons = []
    for name, paths in together.items():
        size = rules.size[name] if isinstance(rules.size, Mapping) else rules.size
        assert isinstance(size, int)
        counted = [each for path in paths if len((each := _counted(path, measures.sources[path])).rows)]
        if endless := [each for each in counted if _is_endless(form, each.path)]:
            commons.append(common := CommonValues(form, endless, size))
            common.check([weights for _, weights in form.mixes[()].phases] if form.mixes else [{}])
        elif drawn := [each for each in counted if form.is_drawn(each.path)]:
            _check_finite(drawn, size)
    return commons


def _is_endless(form: Form, path: SourcePath) -> bool:
    return any(isinstance(op, Repeat) and not op.times for op in form.lineage(path))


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
    source: SourceMeasures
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
    return _Counted(path, source, rows, keys, len(source.read.extent.blocks) / max(1, len(blocks)))


class CommonValues:
    """Of endless sources that share batches. A value is served once a batch, so one that comes more often piles up.

    It keeps only those that are too common within some source, since no weights can make any other so.
    """

    def __init__(self, form: Form, counted: list[_Counted], size: int) -> None:
        self._form, self._size = form, size
        tallies = [_tally([each]) for each in counted]
        often = [
            values[counts * size > len(each.rows)] for (values, counts), each in zip(tallies, counted, strict=True)
        ]
        self._values = np.unique(np.concatenate(often))
        self._counted = counted if len(self._values) else []
        self._shares = np.zeros((len(counted), len(self._values)))
        for at, ((values, counts), each) in enumerate(zip(tallies, counted, strict=True)):
            self._shares[at, np.isin(self._values, values)] = counts[np.isin(values, self._values)] / len(each.rows)

    def check(self, phases: Iterable[Mapping[str, float]]) -> None:
        """Each phase has weights for the outermost mix."""
        for weights in phases:
            drawn = np.array([self._share(each.path, weights) for each in self._counted])
            if drawn.any() and (shares := drawn @ self._shares / drawn.sum()).max() * self._size > 1 + 1e-9:
                _refuse_common(self._counted, self._values[shares.argmax()], shares.max(), self._size)

    def _share(self, path: SourcePath, outermost: Mapping[str, float]) -> float:
        share = 1.0
        for depth, name in enumerate(path):
            weights = self._form.mixes[path[:depth]].phases[-1][1] if depth else outermost
            share *= weights[name] / sum(weights.values())
        return share


def _tally(counted: list[_Counted]) -> tuple[Keys, Costs]:
    """Each value, and about how many rows have it."""
    keys = np.concatenate([each.keys.ravel() for each in counted])
    values, which = np.unique(keys, return_inverse=True)
    scales = [each.scale / counted[0].scale for each in counted]
    counts = np.bincount(which, np.repeat(scales, [each.keys.size for each in counted]), len(values))
    return values[values > 0], counts[values > 0]


def _check_finite(counted: list[_Counted], size: int) -> None:
    """Of finite sources whose rows share batches."""
    total, (values, counts) = sum(each.scale * len(each.rows) for each in counted), _tally(counted)
    if (most := counts.max(initial=0) * counted[0].scale) > total / size + MOST_WAITING:
        _refuse_common(counted, values[counts.argmax()], most / total, size)
    fitting = FirstFit(1)
    for keys in (each.keys[start : start + 1024] for each in counted for start in range(0, len(each.rows), 1024)):
        if not fitting.is_done:
            fitting.add([0] * len(keys), [size] * len(keys), keys.tolist())
    if not fitting.is_done and fitting.rows >= size:
        names = " and ".join(repr(name_of(each.path)) for each in counted)
        place, column = _example(counted, values[counts.argmax()])
        raise DataError(
            f"No {size:,} rows of {names} are without a value in common, so no batch can be filled. The most common is "
            f"the {column!r} of {place}, in {most / total:.0%} of the rows. Use a batch size of at most "
            f"{len(fitting.short()[0]):,}, or name fewer columns in distinct."
        )


def _example(counted: list[_Counted], value: np.uint64) -> tuple[Place, str]:
    """A row that has this value, and the column."""
    example = max(counted, key=lambda each: (each.keys == value).sum() / len(each.rows))
    row, column = np.argwhere(example.keys == value)[0]
    (place,) = example.source.read.source.places([int(example.rows[row])])
    return place, [each for key, each in example.source.columns.items() if key.startswith(KEY)][column]


def _refuse_common(counted: list[_Counted], value: np.uint64, share: float, size: int) -> NoReturn:
    place, name = _example(counted, value)
    raise located(
        DataError,
        place,
        f"its value of {name!r} is in {share:.2%} of the rows, and only one row in a batch of {size:,} may have it. "
        f"Use batches of at most {int((1 + 1e-9) / share):,} rows, filter out such rows, or leave the column out of "
        "distinct.",
    )
