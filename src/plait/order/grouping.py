"""Splitting an array of labels into the places of each label."""

from __future__ import annotations

import numpy as np

from plait.order.hashing import Ints


def sort_labels(labels: Ints, count: int) -> Ints:
    """A stable argsort of labels in range(count). NumPy's takes linear time on narrow integers."""
    return labels.astype(np.uint8 if count <= 2**8 else np.uint16 if count <= 2**16 else np.int64).argsort(
        kind="stable"
    )


def groups(labels: Ints) -> list[tuple[int, Ints]]:
    """Each label that occurs, in ascending order, with the places where it does."""
    low, high = int(labels.min()), int(labels.max())
    if low == high:
        return [(low, np.arange(len(labels)))]
    order = sort_labels(labels - low if low else labels, high - low + 1)
    return [(label, order[where]) for label, where in _slices(labels[order])]


def side_by_side(labels: Ints) -> tuple[Ints | slice, list[tuple[int, slice]]]:
    """Like `groups`, as one index that puts equal labels side by side, and each label's slice under that index.

    Labels that lie side by side already are not sorted, and the index is then a slice, which copies nothing.
    """
    low, high = int(labels.min()), int(labels.max())
    if np.count_nonzero(labels[1:] != labels[:-1]) <= high - low:  # else some label must come in two places
        slices = _slices(labels)
        if len(dict(slices)) == len(slices):
            return slice(None), slices
    order = sort_labels(labels - low, high - low + 1)
    return order, _slices(labels[order])


def _slices(labels: Ints) -> list[tuple[int, slice]]:
    """Each stretch of equal labels."""
    starts = [0, *((labels[1:] != labels[:-1]).nonzero()[0] + 1).tolist()]
    return list(zip(labels[starts].tolist(), map(slice, starts, [*starts[1:], len(labels)]), strict=True))


def distinct(labels: Ints) -> tuple[Ints, Ints]:
    """The labels that occur, in ascending order, and each label's place among them. It sorts only sparse ones."""
    count = int(labels.max()) + 1
    if count > 16 * len(labels):
        return np.unique(labels, return_inverse=True)
    seen, places = np.zeros(count, bool), np.empty(count, np.int64)
    seen[labels] = True
    found = seen.nonzero()[0]
    places[found] = np.arange(len(found))
    return found, places[labels]


def inverse(order: Ints) -> Ints:
    """The permutation that undoes `order`."""
    undone = np.empty_like(order)
    undone[order] = np.arange(len(order))
    return undone


def offsets_of(sizes: Ints) -> Ints:
    """Lays things of these sizes end to end. Gives where each starts, and last where they end."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, out=offsets[1:], dtype=np.int64)
    return offsets


def sizes_of(offsets: Ints) -> Ints:
    """The inverse of `offsets_of`. On short arrays np.diff takes several times as long."""
    return offsets[1:] - offsets[:-1]


def ranges(starts: Ints, sizes: Ints) -> Ints:
    """range(start, start + size) for each pair, joined."""
    offsets = offsets_of(sizes)
    joined: Ints = (starts - offsets[:-1]).repeat(sizes) + np.arange(offsets[-1])
    return joined
