"""How much of each source a run uses.

Each source is used at a constant rate, taken from its sample, until the weights change or some source ends.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

from plait.analysis.legs import Leg
from plait.analysis.sampling import Sample
from plait.core import Op, SourcePath
from plait.errors import ConfigError
from plait.ops.mix import Mix
from plait.ops.read import Read
from plait.ops.repeat import Repeat

Amounts = dict[SourcePath, float]  # in rows as the sources hold them

# Under one set of weights. Data that ends this often is small, so the rest is extrapolated from its average.
_MOST_INTERVALS = 2000


class Interval(NamedTuple):
    """Steps over which the mixture stays the same."""

    start: float
    stop: float
    used: Amounts


def forecast(root: Op, samples: dict[SourcePath, Sample], legs: list[Leg]) -> tuple[list[Interval], Amounts]:
    """What is served, and all the rows that are gone over: the skipped and the excluded ones too."""
    model = _Model(root, samples)
    intervals: list[Interval] = []
    passed: Amounts = defaultdict(float)
    for leg in legs:
        phase: list[Interval] = []
        at, stop = float(leg.start), leg.start + leg.batches
        while at < stop and len(phase) < _MOST_INTERVALS:
            rates = model.rates(leg)
            spent = {path: rate * model.stretch(path, leg) for path, rate in rates.items()}
            end = min(stop, *(at + model.left[path] / rate for path, rate in spent.items()))
            phase.append(Interval(at, end, {path: rate * (end - at) for path, rate in rates.items()}))
            for path, rate in spent.items():
                model.left[path] -= rate * (end - at)
            at = end
        if at < stop:
            scale = leg.batches / (at - leg.start)
            phase = [Interval(leg.start, stop, {path: used * scale for path, used in total(phase).items()})]
        for path, used in total(phase).items():
            passed[path] += used * model.stretch(path, leg)
        intervals += [] if leg.skipped else phase
    return intervals, passed


def total(intervals: list[Interval]) -> Amounts:
    amounts: Amounts = defaultdict(float)
    for interval in intervals:
        for path, used in interval.used.items():
            amounts[path] += used
    return amounts


class _Model:
    def __init__(self, root: Op, samples: dict[SourcePath, Sample]) -> None:
        self._chains, self._samples = dict(root.walk()), samples
        self.left: Amounts = {}  # for a source, the rows that remain; for a mix, the repeats that remain
        self._refill((), inclusive=True)

    def stretch(self, path: SourcePath, leg: Leg) -> float:
        """The rows that are gone over for each one that is not excluded."""
        first = self._chains[path][0]
        stored = int(first.source.block_rows.sum()) if isinstance(first, Read) and leg.excluded[path] else 1
        return stored / max(1, stored - leg.excluded[path])

    def rates(self, leg: Leg) -> Amounts:
        """The rows that each step takes of each source."""
        if not (shares := self._proportions((), leg)):
            self._refill((), inclusive=True)  # the next epoch
            shares = self._proportions((), leg)
        if not (rates := self._scaled(shares, 0, "rows", leg.size * leg.growth)):
            raise ConfigError("The recipe gives no rows, or too few to show in a sample. Check its filters.")
        return rates

    def _proportions(self, path: SourcePath, leg: Leg) -> Amounts:
        """The proportions in which the source or mix at `path` now uses its sources. Empty once it has ended."""
        mix = self._chains[path][0]
        if not isinstance(mix, Mix):
            return {path: 1.0} if self.left[path] > 1e-3 else {}
        shares = self._mixed(mix, path, leg)
        if not shares and self.left[path] >= 1:
            self.left[path] -= 1
            self._refill(path, inclusive=False)
            shares = self._mixed(mix, path, leg)
        return shares

    def _mixed(self, mix: Mix, path: SourcePath, leg: Leg) -> Amounts:
        parts = [
            self._scaled(self._proportions((*path, name), leg), len(path) + 1, mix.options.by, weight)
            for name, weight in leg.weights[path].items()
            if weight
        ]
        ended = mix.options.until == "first" and not all(parts)
        return {} if ended else {leaf: rate for part in parts for leaf, rate in part.items()}

    def _scaled(self, shares: Amounts, depth: int, unit: str, wanted: float) -> Amounts:
        given = sum(rate * self._samples[leaf].per_row(depth, unit) for leaf, rate in shares.items())
        return {leaf: rate * wanted / given for leaf, rate in shares.items()} if given else {}

    def _refill(self, below: SourcePath, inclusive: bool) -> None:
        for path, (first, *rest) in self._chains.items():
            if path[: len(below)] == below and (inclusive or path != below):
                times = math.prod(each.times or math.inf for each in rest if isinstance(each, Repeat))
                rows = math.inf if first.traits.size is None else first.traits.size
                self.left[path] = times - 1 if isinstance(first, Mix) else rows and rows * times
