"""Counting the points of an arithmetic sequence, mod 2**64, that fall into each of some ranges."""

from __future__ import annotations

import numpy as np

from plait.order.hashing import Ints, Keys

ONE = 2**64
_FEW = 48  # sums. So few are quicker one by one.
_MOST_POINTS = 2**44  # beyond it, a float's guess of a quotient is too rough


def floor_sum(count: int, slope: int, start: int) -> int:
    """The sum of (start + i * slope) // 2**64 over range(count), by Euclid's algorithm."""
    total, unit = 0, ONE
    while count:
        whole_slope, slope = divmod(slope, unit)
        whole_start, start = divmod(start, unit)
        total += count * (count - 1) // 2 * whole_slope + count * whole_start
        count, start = divmod(slope * count + start, unit)
        unit, slope = slope, unit
    return total


def counts_below(cuts: Keys, first: Keys, stride: int, points: Ints) -> Ints:
    """How many points of sequence i lie below each of cuts[i], which begin with 0.

    Sequence i has points[i] points, from first[i] on.
    """
    # A point lies below a cut when one more multiple of 2**64 lies below the point than below point - cut.
    starts = first[:, None] - cuts
    wrapped = (cuts > first[:, None]) * points[:, None]
    sums = _floor_sums(np.broadcast_to(points[:, None], cuts.shape).ravel(), stride, starts.ravel()).reshape(cuts.shape)
    below: Ints = (sums[:, :1] - sums).view(np.int64) + wrapped
    return below


def _floor_sums(counts: Ints, slope: int, starts: Keys) -> Keys:
    """`floor_sum` of many at once, mod 2**64. The steps of Euclid's algorithm are the same for all."""
    if len(counts) <= _FEW or counts.max() > _MOST_POINTS or slope > ONE - ONE // 8:
        sums = (
            floor_sum(count, slope, start) % ONE for count, start in zip(counts.tolist(), starts.tolist(), strict=True)
        )
        return np.fromiter(sums, np.uint64, len(counts))
    count, total = counts.astype(np.uint64), np.zeros(len(counts), np.uint64)
    count, start = _divided(count, slope, starts, ONE)
    unit, slope = slope, ONE
    while count.any():
        whole_slope, slope = divmod(slope, unit)
        whole_start, start = np.divmod(start, np.uint64(unit))
        pairs = (count >> 1) * ((count - 1) | 1)  # count * (count - 1) / 2, halved before it can overflow
        total += pairs * np.uint64(whole_slope % ONE) + count * whole_start
        count, start = _divided(count, slope, start, unit)
        unit, slope = slope, unit
    return total


def _divided(count: Keys, slope: int, start: Keys, unit: int) -> tuple[Keys, Keys]:
    """divmod(slope * count + start, unit). The product has up to 112 bits, so floats guess the quotient."""
    guess = count * (slope / unit) + start * (1 / unit)
    low_bits = count * np.uint64(slope) + start
    if unit == ONE:
        return np.rint(guess - low_bits * (1 / ONE)).astype(np.uint64), low_bits
    quotient = guess.astype(np.uint64)
    rest = low_bits - quotient * np.uint64(unit)
    # A guess is off by one at most, and then only just, so `rest` is a little under 0 or a little over the unit.
    negative = rest > unit + (ONE - unit) // 2
    over = (rest >= unit) & ~negative
    return quotient + over - negative, rest + negative * np.uint64(unit) - over * np.uint64(unit)
