"""Strings and lists of numbers as references, so that shuffling, mixing and packing copy no bytes.

A span is an address, a size in bytes, and the object that keeps that memory alive. The three always travel
together. This is the only file in which rows are reached by their addresses.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from plait.order.grouping import offsets_of, sizes_of
from plait.order.hashing import Ints
from plait.rows.buffers import TEXT_TYPES, is_list, numpy_dtype, offsets_in, to_arrow, to_numpy
from plait.rows.column import ArrowColumn, Column
from plait.rows.ragged import RaggedArray

# Keyed by the types' ids, since pyarrow hashes a type through its text.
_WIDE = {pa.string().id: pa.large_string(), pa.binary().id: pa.large_binary()}
_BYTES = {*_WIDE, *(dtype.id for dtype in _WIDE.values())}
_ROOM = 1.25  # Arrow allocates this many times the mean size for each piece, since growing would copy the output again
_LONG_TEXT = 512  # bytes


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
        if array.type.id in _BYTES:
            data = np.frombuffer(array.buffers()[2] or b"", np.uint8)
        elif is_list(array.type) and numpy_dtype(array.type.value_type) and not array.values.null_count:
            data = to_numpy(array.values)
        else:
            return None
        return Flat(data, offsets_in(array), _address(data))


def column_of(array: pa.Array) -> Column:
    """References to an array's values where that is possible, and else the array itself."""
    flat = Flat.of(array)
    return ArrowColumn(array) if flat is None else SpanColumn.over(array.type, flat.data, flat.offsets)


class SpanColumn(Column):
    __slots__ = ("dtype", "pieces")

    def __init__(self, dtype: pa.DataType, pieces: RaggedArray) -> None:
        self.dtype = dtype
        self.pieces = pieces  # its fields are the addresses, sizes and owners

    @staticmethod
    def over(dtype: pa.DataType, data: npt.NDArray[Any], offsets: Ints) -> SpanColumn:
        """Row i is data[offsets[i]:offsets[i + 1]]."""
        owners = np.empty(len(offsets) - 1, object)
        owners.fill(data)
        spans = _checked(_address(data), len(data), data.itemsize, offsets[:-1], offsets[1:])
        return SpanColumn(dtype, RaggedArray([*spans, owners]))

    @staticmethod
    def gather(dtype: pa.DataType, parts: Sequence[Flat], owners: Sequence[Any], which: Ints, rows: Ints) -> SpanColumn:
        """Row i is row rows[i] of parts[which[i]]. An owner keeps its part alive."""
        addresses, limits, counts = np.array([(part.address, len(part.data), len(part.offsets)) for part in parts]).T
        offsets, at = np.concatenate([part.offsets for part in parts]), offsets_of(counts)[which] + rows
        spans = _checked(addresses[which], limits[which], parts[0].data.itemsize, offsets[at], offsets[1:][at])
        return SpanColumn(dtype, RaggedArray([*spans, np.fromiter(owners, object, len(owners))[which]]))

    def __len__(self) -> int:
        return len(self.pieces)

    @property
    def nbytes(self) -> int:
        return int(self.pieces.fields[1].sum())

    @property
    def item_dtype(self) -> np.dtype[Any]:
        """NumPy's type for the numbers in a list, or for the bytes of a string."""
        return (is_list(self.dtype) and numpy_dtype(self.dtype.value_type)) or np.dtype(np.uint8)

    def sizes(self) -> Ints:
        """Each row's bytes."""
        sizes, bounds = self.pieces.fields[1], self.pieces.bounds
        return sizes if bounds is None else sizes_of(offsets_of(sizes)[bounds])

    def lengths(self) -> Ints:
        return self.sizes() // self.item_dtype.itemsize if is_list(self.dtype) else super().lengths()

    def take(self, rows: Ints) -> SpanColumn:
        return SpanColumn(self.dtype, self.pieces.take(rows))

    def slice(self, start: int, stop: int) -> SpanColumn:
        return SpanColumn(self.dtype, self.pieces.slice(start, stop))

    def parts(self, rows: Ints, starts: Ints, lengths: Ints) -> list[npt.NDArray[Any]]:
        """The fields of the pieces row[start:start + length]. Each of the rows must be a single piece."""
        addresses, _, owners = self.pieces.fields
        width = self.item_dtype.itemsize
        return [addresses[rows] + starts * width, lengths * width, owners[rows]]

    def views(self) -> Iterator[memoryview]:
        """Each row's bytes, where they lie. Each of the rows must be a single piece."""
        addresses, sizes, owners = self.pieces.fields
        starts = addresses - (base := int(addresses.min()))
        memory = memoryview(pa.foreign_buffer(base, int((starts + sizes).max()), owners))
        return map(memory.__getitem__, map(slice, starts.tolist(), (starts + sizes).tolist()))

    def arrow(self) -> pa.Array:
        return Copier(self).copy(0, len(self))

    def compact(self) -> SpanColumn:
        return SpanColumn.over(self.dtype, *Copier(self).flat(0, len(self)))


class Copier:
    """Copies any range of a column's rows, in one call that does not hold the GIL.

    Arrow's `take` does that if it is shown one array that has the spans as its odd values. It reads only the values
    taken, and sizes its output from the array's two ends. All else is prepared once, because each NumPy call lets
    go of the GIL too, and getting it back costs more than the call.
    """

    def __init__(self, column: SpanColumn) -> None:
        self._dtype, self._item_dtype, self._bounds = column.dtype, column.item_dtype, column.pieces.bounds
        addresses, sizes, owners = column.pieces.fields
        offsets, values = offsets_of(sizes), 2 * len(sizes) + 1
        self._offsets = (offsets if self._bounds is None else offsets[self._bounds]) // self._item_dtype.itemsize
        if offsets[-1]:
            base, edges = int(addresses.min()), np.empty(values + 1, np.int64)
            np.subtract(addresses, base, out=edges[1:-1:2])
            np.add(edges[1:-1:2], sizes, out=edges[2:-1:2])
            edges[0], edges[-1] = 0, values * (int(_ROOM * offsets[-1]) // len(sizes) + 1)
            memory = pa.foreign_buffer(base, int(edges.max()), owners)
            self._everything = pa.Array.from_buffers(pa.large_binary(), values, [None, pa.py_buffer(edges), memory])
            self._odd = to_arrow(np.arange(1, values, 2))

    def long_texts(self, first: int, ranges: Sequence[tuple[int, int]]) -> list[list[str]] | None:
        """The strings of each range of rows, counted from `first`, straight from where they lie.

        None unless they are valid text, and long enough on average for that to be quicker than a copy.
        """
        if self._texts is not None:
            with suppress(ValueError):
                return [
                    self._texts[2 * (first + start) : 2 * (first + stop)].to_pylist()[1::2] for start, stop in ranges
                ]
        return None

    @cached_property
    def _texts(self) -> pa.Array | None:
        """The rows as the odd values of one array. The even values, which are the gaps between rows, are null."""
        if (
            self._dtype not in TEXT_TYPES
            or self._bounds is not None
            or self._offsets[-1] < _LONG_TEXT * len(self._offsets)
        ):
            return None
        count, (_, edges, memory) = len(self._everything), self._everything.buffers()
        return pa.Array.from_buffers(
            pa.large_string(), count, [pa.py_buffer(b"\xaa" * (count // 8 + 1)), edges, memory]
        )

    def cuts(self, size: int) -> list[int]:
        """The rows at which to cut the column into ranges of about `size` items, its two ends included."""
        inner = self._offsets.searchsorted(np.arange(size, self._offsets[-1], size))
        return sorted({0, *inner.tolist(), len(self._offsets) - 1})

    def flat(self, start: int, stop: int) -> tuple[npt.NDArray[Any], Ints]:
        """The rows' items end to end in fresh memory, and the offsets of the rows among them."""
        offsets = self._offsets[start : stop + 1] - self._offsets[start]
        first, last = (start, stop) if self._bounds is None else self._bounds[[start, stop]].tolist()
        joined = self._everything.take(self._odd[first:last]).buffers()[2] if offsets[-1] else bytearray()
        return np.frombuffer(joined, self._item_dtype, offsets[-1]), offsets

    def copy(self, start: int, stop: int, wide: bool = False) -> pa.Array:
        """The rows in fresh memory, as an array of their own type, or of its 64-bit twin if asked or needed."""
        dtype, (data, offsets) = self._dtype, self.flat(start, stop)
        if isinstance(dtype, pa.FixedSizeListType):
            return pa.Array.from_buffers(dtype, stop - start, [None], children=[to_arrow(data)])
        narrow = dtype.id in _WIDE or isinstance(dtype, pa.ListType)
        if narrow and (wide or len(data) >= 2**31):
            dtype, narrow = _WIDE.get(dtype.id) or pa.large_list(dtype.value_field), False
        buffers = [None, pa.py_buffer(offsets.astype(np.int32) if narrow else offsets)]
        if dtype.id in _BYTES:
            return pa.Array.from_buffers(dtype, stop - start, [*buffers, pa.py_buffer(data)])
        return pa.Array.from_buffers(dtype, stop - start, buffers, children=[to_arrow(data)])


def _address(data: npt.NDArray[Any]) -> int:
    return int(data.__array_interface__["data"][0])


def _checked(address: int | Ints, limit: int | Ints, width: int, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """The addresses and sizes of these ranges of values, in memory that holds `limit` of them."""
    sizes = stops - starts
    if len(sizes) and (starts | sizes | (limit - stops)).min() < 0:
        raise ValueError("a column's offsets point outside its data")
    return (address + starts, sizes) if width == 1 else (address + starts * width, sizes * width)
