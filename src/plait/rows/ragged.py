"""Rows that each consist of one or more pieces: a plain row of one, a packed row of several."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from plait.order.grouping import offsets_of, ranges, sizes_of
from plait.order.hashing import Ints

R = TypeVar("R", bound="RaggedArray")


class RaggedArray:
    """`fields` are arrays with an entry for each piece. Row i has the pieces bounds[i]:bounds[i + 1]."""

    __slots__ = ("bounds", "fields")

    def __init__(self, fields: Sequence[npt.NDArray[Any]], bounds: Ints | None = None) -> None:
        self.fields = fields
        self.bounds = bounds  # None: one piece in each row

    def __len__(self) -> int:
        return len(self.fields[0]) if self.bounds is None else len(self.bounds) - 1

    def counts(self) -> Ints:
        return np.ones(len(self), np.int64) if self.bounds is None else sizes_of(self.bounds)

    def take(self: R, rows: Ints) -> R:
        if self.bounds is None:
            return type(self)([field.take(rows, axis=0) for field in self.fields])
        counts = self.counts()[rows]
        pieces = ranges(self.bounds[rows], counts)
        return type(self)([field.take(pieces, axis=0) for field in self.fields], offsets_of(counts))

    def slice(self: R, start: int, stop: int) -> R:
        if self.bounds is None:
            return type(self)([field[start:stop] for field in self.fields])
        bounds = self.bounds[start : stop + 1]
        return type(self)([field[bounds[0] : bounds[-1]] for field in self.fields], bounds - bounds[0])

    @staticmethod
    def concat(parts: Sequence[R]) -> R:
        fields = [np.concatenate(same) for same in zip(*(part.fields for part in parts), strict=True)]
        if all(part.bounds is None for part in parts):
            return type(parts[0])(fields)
        return type(parts[0])(fields, offsets_of(np.concatenate([part.counts() for part in parts])))
