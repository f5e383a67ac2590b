"""Strings and lists of numbers as references, so that shuffling, mixing and packing copy no bytes.

A span is an address, a size in bytes, and the object that keeps that memory alive. The three always travel
together. This is the only file that turns an address back into data.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from plait.order.grouping import offsets_of, sizes_of
from plait.order.hashing import Ints
from plait.rows.buffers import dtype_of, is_list, offsets_in, to_arrow, to_numpy
from plait.rows.pieces import Pieces

_WIDE = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}
_BYTES = {*_WIDE, *_WIDE.values()}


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
        if array.type in _BYTES:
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

    def join(self) -> tuple[npt.NDArray[Any], Ints]:
        """Copies the rows into fresh memory, end to end. Gives the values and each row's offset in them."""
        addresses, sizes, owners = self.pieces.fields
        offsets = offsets_of(sizes)
        total = int(offsets[-1])
        if self.pieces.bounds is not None:
            offsets = offsets[self.pieces.bounds]
        if not total:
            return np.empty(0, self.dtype), offsets
        # Arrow's `take` copies every span in one call, without the GIL, if it is shown one array that has
        # them as its odd values. It reads only the values taken, and sizes its output from the two ends.
        base = int(addresses.min())
        edges = np.empty(2 * len(sizes) + 2, np.int64)
        edges[0], edges[-1] = 0, (2 * len(sizes) + 1) * -(-total // len(sizes))
        edges[1:-1:2] = addresses - base
        edges[2:-1:2] = edges[1:-1:2] + sizes
        memory = pa.foreign_buffer(base, int(edges.max()), owners)
        everything = pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, [None, pa.py_buffer(edges), memory])
        data = everything.take(to_arrow(np.arange(1, len(edges) - 1, 2))).buffers()[2]
        dtype = self.dtype
        return np.frombuffer(data, dtype, total // dtype.itemsize), offsets // dtype.itemsize

    def arrow(self, wide: bool = False) -> pa.Array:
        """The rows as an array of their own type, or of its 64-bit twin if asked or needed."""
        data, offsets = self.join()
        kind = self.type
        if isinstance(kind, pa.FixedSizeListType):
            return pa.Array.from_buffers(kind, len(self), [None], children=[to_arrow(data)])
        narrow = kind in _WIDE or isinstance(kind, pa.ListType)
        if narrow and (wide or len(data) >= 2**31):
            kind, narrow = _WIDE.get(kind) or pa.large_list(kind.value_field), False
        buffers = [None, pa.py_buffer(offsets.astype(np.int32) if narrow else offsets)]
        if kind in _BYTES:
            return pa.Array.from_buffers(kind, len(self), [*buffers, pa.py_buffer(data)])
        return pa.Array.from_buffers(kind, len(self), buffers, children=[to_arrow(data)])


def _filled(size: int, owner: object) -> npt.NDArray[np.object_]:
    owners = np.empty(size, object)
    owners.fill(owner)
    return owners
