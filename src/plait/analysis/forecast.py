"""How much of each source a run uses.

Each source is used at a constant rate, taken from its sample, until the weights change or some source ends.
"""

from __future__ import annotations

import math
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from plait.analysis.sampling import Sample
from plait.core import SourcePath, Step, from_step
from plait.errors import ConfigError
from plait.steps.mix import Mix
from plait.steps.repeat import Repeat

Amounts = dict[SourcePath, float]  # in rows as the sources hold them

# Under one set of weights. Data that ends this often is small, so the rest is extrapolated from its average.
_MOST_INTERVALS = 2000


class Interval(NamedTuple):
    """Steps over which the mixture stays the same."""

    start: float
    stop: float
    used: Amounts


def forecast(root: Step, samples: dict[SourcePath, Sample], batch_size: int, steps: int) -> list[Interval]:
    model = _Model(root, samples)
    changes = {at for _, (first, *_) in root.walk() if isinstance(first, Mix) for at, _ in first.phases}
    intervals: list[Interval] = []
    for start, stop in pairwise(sorted({0, steps, *(at for at in changes if at < steps)})):
        phase: list[Interval] = []
        at = float(start)
        while at < stop and len(phase) < _MOST_INTERVALS:
            rates = model.rates(start, batch_size)
            end = min(stop, *(at + model.left[path] / rate for path, rate in rates.items()))
            phase.append(Interval(at, end, {path: rate * (end - at) for path, rate in rates.items()}))
            for path, used in phase[-1].used.items():
                model.left[path] -= used
            at = end
        if at < stop:
            scale = (stop - start) / (at - start)
            phase = [Interval(start, stop, {path: used * scale for path, used in total(phase).items()})]
        intervals += phase
    return intervals


def total(intervals: list[Interval]) -> Amounts:
    amounts: Amounts = defaultdict(float)
    for interval in intervals:
        for path, used in interval.used.items():
            amounts[path] += used
    return amounts


class _Model:
    def __init__(self, root: Step, samples: dict[SourcePath, Sample]) -> None:
        self._chains, self._samples = dict(root.walk()), samples
        self.left: Amounts = {}  # for a source, the rows that remain; for a mix, the repeats that remain
        self._refill((), inclusive=True)

    def rates(self, step: int, batch_size: int) -> Amounts:
        """The rows that each step takes of each source."""
        if not (shares := self._proportions((), step)):
            self._refill((), inclusive=True)  # the next epoch
            shares = self._proportions((), step)
        if not (rates := self._scaled(shares, 0, "rows", batch_size)):
            raise ConfigError("The recipe gives no rows, or too few to show in a sample. Check its filters.")
        return rates

    def _proportions(self, path: SourcePath, step: int) -> Amounts:
        """The proportions in which the source or mix at `path` now uses its sources. Empty once it has ended."""
        mix = self._chains[path][0]
        if not isinstance(mix, Mix):
            return {path: 1.0} if self.left[path] > 1e-3 else {}
        shares = self._mixed(mix, path, step)
        if not shares and self.left[path] >= 1:
            self.left[path] -= 1
            self._refill(path, inclusive=False)
            shares = self._mixed(mix, path, step)
        return shares

    def _mixed(self, mix: Mix, path: SourcePath, step: int) -> Amounts:
        parts = [
            self._scaled(self._proportions((*path, name), step), len(path) + 1, mix.options.by, weight)
            for name, weight in from_step(mix.phases, step)[0][1].items()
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
