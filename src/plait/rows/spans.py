"""Strings and lists of numbers as references, so that shuffling, mixing and packing copy no bytes.

A span is an address, a size in bytes, and the object that keeps that memory alive. The three always travel
together.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from plait.order.grouping import offsets_of, sizes_of
from plait.order.hashing import Ints
from plait.rows.buffers import dtype_of, is_list, offsets_in, to_numpy
from plait.rows.copying import BYTES, Copier
from plait.rows.ragged import RaggedArray


class Flat(NamedTuple):
    """An array of strings or of lists of numbers, as NumPy sees it: row i is data[offsets[i]:offsets[i + 1]]."""

    data: npt.NDArray[Any]
    offsets: Ints
    address: int  # of `data`

    @staticmethod
    def of(array: pa.Array) -> Flat | None:
        """None if the array has nulls or is of another type."""
        if array.null_count:
            return None
        if array.type.id in BYTES:
            data = np.frombuffer(array.buffers()[2] or b"", np.uint8)
        elif is_list(array.type) and dtype_of(array.type.value_type) and not array.values.null_count:
            data = to_numpy(array.values)
        else:
            return None
        return Flat(data, offsets_in(array), _address(data))


class SpanColumn:
    __slots__ = ("pieces", "type")

    def __init__(self, kind: pa.DataType, pieces: RaggedArray) -> None:
        self.type = kind
        self.pieces = pieces  # fields: addresses, sizes, owners

    @staticmethod
    def of(array: pa.Array) -> SpanColumn | None:
        """References to an array's values, unless it has nulls or is of another type."""
        flat = Flat.of(array)
        return flat and SpanColumn.over(array.type, flat.data, flat.offsets)

    @staticmethod
    def over(kind: pa.DataType, data: npt.NDArray[Any], offsets: Ints) -> SpanColumn:
        """Row i is data[offsets[i]:offsets[i + 1]]."""
        starts, stops, owners = offsets[:-1], offsets[1:], np.empty(len(offsets) - 1, object)
        owners.fill(data)
        return SpanColumn(
            kind, RaggedArray([*_checked(_address(data), len(data), data.itemsize, starts, stops), owners])
        )

    @staticmethod
    def gather(
        kind: pa.DataType, parts: Sequence[Flat], owners: Sequence[object], which: Ints, rows: Ints
    ) -> SpanColumn:
        """Row i is row rows[i] of parts[which[i]]. An owner keeps its part alive."""
        addresses, limits, counts = np.array([(part.address, len(part.data), len(part.offsets)) for part in parts]).T
        offsets, at = np.concatenate([part.offsets for part in parts]), offsets_of(counts)[which] + rows
        fields = _checked(addresses[which], limits[which], parts[0].data.itemsize, offsets[at], offsets[1:][at])
        return SpanColumn(kind, RaggedArray([*fields, np.fromiter(owners, object, len(owners))[which]]))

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

    def take(self, rows: Ints) -> SpanColumn:
        return SpanColumn(self.type, self.pieces.take(rows))

    def slice(self, start: int, stop: int) -> SpanColumn:
        return SpanColumn(self.type, self.pieces.slice(start, stop))

    def parts(self, rows: Ints, starts: Ints, lengths: Ints) -> list[npt.NDArray[Any]]:
        """The fields of the pieces row[start:start + length]. The rows must be plain ones."""
        addresses, _, owners = self.pieces.fields
        width = self.dtype.itemsize
        return [addresses[rows] + starts * width, lengths * width, owners[rows]]

    def copier(self) -> Copier:
        return Copier(self.type, self.dtype, self.pieces)

    def arrow(self) -> pa.Array:
        return self.copier().copy(0, len(self))


def _address(data: npt.NDArray[Any]) -> int:
    return int(data.__array_interface__["data"][0])


def _checked(address: int | Ints, limit: int | Ints, width: int, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """The addresses and sizes of these ranges of values, in memory that holds `limit` of them."""
    sizes = stops - starts
    if len(sizes) and (starts | sizes | (limit - stops)).min() < 0:
        raise ValueError("a column's offsets point outside its data")
    return (address + starts, sizes) if width == 1 else (address + starts * width, sizes * width)
