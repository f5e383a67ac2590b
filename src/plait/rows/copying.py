"""From spans back to Arrow arrays. This is the only place that reads memory by its address."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from plait.order.grouping import offsets_of
from plait.order.hashing import Ints
from plait.rows.buffers import to_arrow
from plait.rows.pieces import Pieces

WIDE = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}
BYTES = {*WIDE, *WIDE.values()}


class Copier:
    """Copies runs of rows into fresh memory, each in one call that does not hold the GIL.

    Arrow's `take` does that if it is shown one array that has the spans as its odd values. It reads only the values
    taken, and sizes its output from the array's two ends.
    """

    def __init__(self, kind: pa.DataType, dtype: np.dtype[Any], pieces: Pieces) -> None:
        addresses, sizes, owners = pieces.fields
        self._kind, self._dtype, count = kind, dtype, len(sizes)
        self._first_piece = np.arange(count + 1) if pieces.bounds is None else pieces.bounds
        self._offsets = offsets_of(sizes) if pieces.bounds is None else offsets_of(sizes)[pieces.bounds]
        if not self._offsets[-1]:
            return
        base = int(addresses.min())
        self._edges = edges = np.zeros(2 * count + 2, np.int64)
        np.subtract(addresses, base, out=edges[1:-1:2])
        np.add(edges[1:-1:2], sizes, out=edges[2:-1:2])
        buffers = [None, pa.py_buffer(edges), pa.foreign_buffer(base, int(edges.max()), owners)]
        self._everything = pa.Array.from_buffers(pa.large_binary(), 2 * count + 1, buffers)
        self._odd = to_arrow(np.arange(1, 2 * count, 2))

    def copy(self, start: int, stop: int) -> Callable[..., pa.Array]:
        """Copies now. The call returned makes the array, and is left to a thread that has the GIL anyway."""
        offsets, data = self._offsets[start : stop + 1], bytearray()
        if size := int(offsets[-1] - offsets[0]):
            first, last = int(self._first_piece[start]), int(self._first_piece[stop])
            self._edges[-1] = len(self._everything) * -(-size // (last - first))
            data = self._everything.take(self._odd[first:last]).buffers()[2]
        return partial(_array, self._kind, np.frombuffer(data, self._dtype, size // self._dtype.itemsize), offsets)


def _array(kind: pa.DataType, data: Any, offsets: Ints, wide: bool = False) -> pa.Array:
    """An array of the rows' own type, or of its 64-bit twin if asked or needed."""
    if isinstance(kind, pa.FixedSizeListType):
        return pa.Array.from_buffers(kind, len(offsets) - 1, [None], children=[to_arrow(data)])
    narrow = kind in WIDE or isinstance(kind, pa.ListType)
    if narrow and (wide or len(data) >= 2**31):
        kind, narrow = WIDE.get(kind) or pa.large_list(kind.value_field), False
    offsets = offsets - offsets[0] if data.itemsize == 1 else (offsets - offsets[0]) // data.itemsize
    buffers = [None, pa.py_buffer(offsets.astype(np.int32) if narrow else offsets)]
    if kind in BYTES:
        return pa.Array.from_buffers(kind, len(offsets) - 1, [*buffers, pa.py_buffer(data)])
    return pa.Array.from_buffers(kind, len(offsets) - 1, buffers, children=[to_arrow(data)])
