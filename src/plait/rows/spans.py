"""Strings and lists of numbers as references, so that shuffling, mixing and packing copy no bytes.

A span is an address, a size in bytes, and the object that keeps that memory alive. The three always travel
together.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from plait.order.grouping import offsets_of, sizes_of
from plait.order.hashing import Ints
from plait.rows.buffers import dtype_of, is_list, offsets_in, to_numpy
from plait.rows.copying import BYTES, copied
from plait.rows.pieces import Pieces


class Spans:
    __slots__ = ("pieces", "type")

    def __init__(self, kind: pa.DataType, pieces: Pieces) -> None:
        self.type = kind
        self.pieces = pieces  # fields: addresses, sizes, owners

    @staticmethod
    def of(array: pa.Array) -> Spans | None:
        """References to an array's values, unless it has nulls or is of another type."""
        if array.null_count:
            return None
        if array.type in BYTES:
            data = np.frombuffer(array.buffers()[2] or b"", np.uint8)
        elif is_list(array.type) and dtype_of(array.type.value_type) and not array.values.null_count:
            data = to_numpy(array.values)
        else:
            return None
        return Spans.over(array.type, data, offsets_in(array))

    @staticmethod
    def over(kind: pa.DataType, data: npt.NDArray[Any], offsets: Ints) -> Spans:
        """Row i is data[offsets[i]:offsets[i + 1]]."""
        sizes = sizes_of(offsets)
        if len(sizes) and (offsets[0] < 0 or offsets[-1] > len(data) or sizes.min() < 0):
            raise ValueError("a column's offsets point outside its data")
        addresses = offsets[:-1] * data.itemsize + data.__array_interface__["data"][0]
        return Spans(kind, Pieces([addresses, sizes * data.itemsize, _filled(len(sizes), data)]))

    def __len__(self) -> int:
        return len(self.pieces)

    @property
    def nbytes(self) -> int:
        return int(self.pieces.fields[1].sum())

    @property
    def dtype(self) -> np.dtype[Any]:
        return (is_list(self.type) and dtype_of(self.type.value_type)) or np.dtype(np.uint8)

    def lengths(self) -> Ints:
        sizes, bounds = self.pieces.fields[1], self.pieces.bounds
        lengths: Ints = (sizes if bounds is None else sizes_of(offsets_of(sizes)[bounds])) // self.dtype.itemsize
        return lengths

    def take(self, rows: Ints) -> Spans:
        return Spans(self.type, self.pieces.take(rows))

    def slice(self, start: int, stop: int) -> Spans:
        return Spans(self.type, self.pieces.slice(start, stop))

    def parts(self, rows: Ints, starts: Ints, lengths: Ints) -> list[npt.NDArray[Any]]:
        """The fields of the pieces row[start:start + length]. The rows must be plain ones."""
        addresses, _, owners = self.pieces.fields
        width = self.dtype.itemsize
        return [addresses[rows] + starts * width, lengths * width, owners[rows]]

    @staticmethod
    def gather(parts: Sequence[tuple[Spans, Ints, Ints, object]], size: int) -> Spans:
        """From each (spans, rows, places, owner), those plain rows put at those places."""
        addresses, sizes = np.empty(size, np.int64), np.empty(size, np.int64)
        owners = np.empty(size, object)
        for spans, rows, places, owner in parts:
            addresses[places] = spans.pieces.fields[0][rows]
            sizes[places] = spans.pieces.fields[1][rows]
            owners[places] = owner
        return Spans(parts[0][0].type, Pieces([addresses, sizes, owners]))

    def arrow(self, wide: bool = False) -> pa.Array:
        return copied(self.type, self.dtype, self.pieces, wide)


def _filled(size: int, owner: object) -> npt.NDArray[np.object_]:
    owners = np.empty(size, object)
    owners.fill(owner)
    return owners
