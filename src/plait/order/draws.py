"""Endless sequences of sources, drawn by weight, in which any source's count so far is cheap to find."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, Protocol

import numpy as np

from plait.order.counting import ONE, counts_below, floor_sum
from plait.order.hashing import GOLDEN, Ints, Keys, key_of, permutation

Weights = tuple[float, ...]

_QUICKER_TO_DRAW = 4096  # offsets. So few are counted by drawing them.


class Draws(Protocol):
    def sources(self, start: int, stop: int) -> Ints:
        """The source drawn at each offset of a range."""

    def count(self, source: int, stop: int) -> int:
        """How often a source is drawn before an offset."""

    def counts(self, start: int, stop: int) -> Ints:
        """How often each source is drawn in a range."""


class ExactDraws:
    """Lane l at offset o takes the source whose share of [0, 1) holds (l / lanes + o * stride) mod 1.

    lanes * stride is the golden ratio (mod 1), the number whose multiples spread most evenly. So the counts
    over all lanes stay within a few rows of their shares, and the bound grows only with the logarithm.
    """

    def __init__(self, weights: Weights, lane: int, lanes: int, shift: int = 0) -> None:
        self._cuts, self._inner_cuts = _cuts(weights)
        self._origin = (lane * ONE // lanes + shift) % ONE
        self._stride = _stride(lanes)

    def sources(self, start: int, stop: int) -> Ints:
        points = np.arange(start, stop, dtype=np.uint64) * np.uint64(self._stride) + np.uint64(self._origin)
        return self._inner_cuts.searchsorted(points, "right")

    def count(self, source: int, stop: int) -> int:
        low, high = self._cuts[source : source + 2]
        if low == high:
            return 0
        # A point lies in [low, high) when one more multiple of 1 lies below point - low than point - high.
        origin = self._origin + ONE
        return floor_sum(stop, self._stride, origin - low) - floor_sum(stop, self._stride, origin - high)

    def counts(self, start: int, stop: int) -> Ints:
        if stop - start <= _QUICKER_TO_DRAW:
            return np.bincount(self.sources(start, stop), minlength=len(self._cuts) - 1)
        counts: Ints = self.counts_of([self], np.array([start, stop]))[0]
        return counts

    @staticmethod
    def counts_of(draws: Sequence[ExactDraws], edges: Ints, lanes: int = 1) -> Ints:
        """The `counts` of each of one lane's draws, from its edge to the next.

        Given the draws of lane 0 and the number of `lanes`, it counts all lanes. Their points at one offset lie evenly
        spaced, so each lane adds a whole share of every range, and one point, that of a sequence `lanes` times as
        fast, decides the rest.
        """
        cuts, ends = np.zeros((len(draws), len(draws[0]._cuts)), np.uint64), [len(each._inner_cuts) for each in draws]
        for row, each, end in zip(cuts, draws, ends, strict=True):
            row[1 : end + 1] = each._inner_cuts
        stride, points = draws[0]._stride * lanes % ONE, np.diff(edges)
        first = edges[:-1].astype(np.uint64) * np.uint64(stride) + np.uint64(draws[0]._origin)
        below = counts_below(cuts * np.uint64(lanes), first, stride, points)
        if lanes > 1:
            below += (cuts.astype(object) * lanes // ONE).astype(np.int64) * points[:, None]
        at_the_end = np.arange(cuts.shape[1]) > np.array(ends)[:, None]  # cuts of 2**64, which has all below it
        return np.diff(np.where(at_the_end, lanes * points[:, None], below))


@lru_cache(4096)
def _cuts(weights: Weights) -> tuple[list[int], Keys]:
    ratios = [weight.as_integer_ratio() for weight in weights]
    scale = max(denominator for _, denominator in ratios)  # they are all powers of two
    totals = [0, *accumulate(numerator * (scale // denominator) for numerator, denominator in ratios)]
    cuts = [total * ONE // totals[-1] for total in totals]
    return cuts, np.array([cut for cut in cuts[1:] if cut < ONE], np.uint64)


@lru_cache(16)
def _stride(lanes: int) -> int:
    """Of the strides that suit all lanes together, the one that also spreads a single lane best."""

    def roughness(stride: int) -> int:
        # The sum of a continued fraction's terms bounds how far a count can stray.
        total, a, b = 0, ONE, stride
        while b > 2**40:
            total, a, b = total + a // b, b, a % b
        return total

    return min(((GOLDEN + turn * ONE) // lanes for turn in range(lanes)), key=roughness)


class RandomDraws:
    """Independent draws, made from the top down so that counting them takes logarithmic time.

    Each range [2**k, 2**(k+1)) gets multinomial counts. Halving a range deals its counts hypergeometrically,
    and a short range is a uniform arrangement of its counts. That is the law of drawing one by one. The
    samplers use only + - * /, which every machine rounds alike.
    """

    _FIRST = 64
    _LEAF = 8192

    def __init__(self, weights: Weights, key: int) -> None:
        self._weights, self._key = weights, key
        # Keyed by rank among the weighted, so that a source added later leaves the past as it was.
        self._ranks = [0, *accumulate(map(bool, weights))]
        self._counts = lru_cache(256)(self._counts_of)
        self._leaf = lru_cache(2)(self._leaf_of)

    def sources(self, start: int, stop: int) -> Ints:
        parts = [np.empty(0, np.int64)]
        while start < stop:
            first = self._leaf_start(start)
            parts.append(self._leaf(first)[start - first : stop - first])
            start += len(parts[-1])
        return np.concatenate(parts)

    def count(self, source: int, stop: int) -> int:
        return int(self._before(stop)[source])

    def counts(self, start: int, stop: int) -> Ints:
        return self._before(stop) - self._before(start)

    def _before(self, stop: int) -> Ints:
        start = self._leaf_start(stop)
        total = np.bincount(self._leaf(start)[: stop - start], minlength=len(self._weights))
        while start:
            # Step back over the widest range of the tree that ends here.
            size = start & -start
            size = size // 2 if size == start > self._FIRST else size
            start -= size
            total += self._counts(start, size)
        return total

    def _leaf_size(self, offset: int) -> int:
        return min(self._LEAF, max(self._FIRST, (1 << offset.bit_length()) // 2))

    def _leaf_start(self, offset: int) -> int:
        return offset - offset % self._leaf_size(offset)

    def _leaf_of(self, start: int) -> Ints:
        size = self._leaf_size(start)
        drawn = np.repeat(np.arange(len(self._weights)), self._counts(start, size))
        return drawn[permutation(key_of(self._key, "leaf", start), size)]

    def _counts_of(self, start: int, size: int) -> list[int]:
        def uniform(source: int) -> float:
            return (key_of(self._key, start, size, self._ranks[source]) >> 11) / 2**53

        counts: list[int] = []
        left = size
        if start in (0, size):
            for source, weight in enumerate(self._weights):
                others = math.fsum(self._weights[source + 1 :])
                counts.append(_binomial(left, weight, others, uniform(source)))
                left -= counts[-1]
            return counts
        parent = self._counts(start - start % (2 * size), 2 * size)
        if start % (2 * size):
            return [both - first for both, first in zip(parent, self._counts(start - size, size), strict=True)]
        others = 2 * size
        for source, both in enumerate(parent):
            others -= both
            counts.append(_hypergeometric(left, both, others, uniform(source)))
            left -= counts[-1]
        return counts


def _binomial(trials: int, good: float, bad: float, uniform: float) -> int:
    if not good or not bad:
        return trials if good else 0
    mean = trials * (good / (good + bad))
    return _sample(uniform, 0, trials, mean, lambda k: (trials - k) / (k + 1) * (good / bad))


def _hypergeometric(picks: int, good: int, bad: float, uniform: float) -> int:
    low, high = max(0, picks - int(bad)), min(picks, good)
    if low == high:
        return low

    def ratio(k: Any) -> Any:
        return (good - k) * (picks - k) / ((k + 1) * (bad - picks + k + 1))

    return _sample(uniform, low, high, picks * good / (good + bad), ratio)


def _sample(uniform: float, low: int, high: int, mean: float, ratio: Callable[[Any], Any]) -> int:
    """Inverts a bell-shaped law on low..high, given the ratio P(k + 1) / P(k)."""
    middle = min(max(round(mean), low), high)
    reach = 9 * math.isqrt(middle) + 30  # nine standard deviations or more
    low, high = max(low, middle - reach), min(high, middle + reach)
    below = np.cumprod(1 / ratio(np.arange(middle - 1, low - 1, -1, dtype=np.float64)))
    above = np.cumprod(ratio(np.arange(middle, high, dtype=np.float64)))
    totals = np.cumsum(np.concatenate([below[::-1], [1.0], above]))
    return min(high, low + int(totals.searchsorted(uniform * totals[-1], "right")))
