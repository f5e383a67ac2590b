"""Splitting an array of labels into the places of each label."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from plait.order.hashing import Ints


def sort_labels(labels: Ints) -> Ints:
    """A stable argsort, in linear time where the labels span 16 bits."""
    low = labels.min()
    narrow = (labels - low).astype(np.uint16) if labels.max() - low < 2**16 else labels
    return np.argsort(narrow, kind="stable")


def groups(labels: Ints) -> list[tuple[int, Ints]]:
    """Each label that occurs, in ascending order, with the places where it does."""
    order = sort_labels(labels)
    ordered = labels[order]
    edges = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(labels)]
    names = ordered[edges[:-1]].tolist()
    return [(name, order[start:stop]) for name, (start, stop) in zip(names, pairwise(edges), strict=True)]


def inverse(order: Ints) -> Ints:
    """The permutation that undoes `order`."""
    undone = np.empty_like(order)
    undone[order] = np.arange(len(order))
    return undone


def offsets_of(sizes: Ints) -> Ints:
    """Where each of these runs starts, and last where they end."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def ranges(starts: Ints, sizes: Ints) -> Ints:
    """range(start, start + size) for each pair, joined."""
    offsets = offsets_of(sizes)
    return np.repeat(starts - offsets[:-1], sizes) + np.arange(offsets[-1])
