"""From spans back to Arrow arrays. This is the only place that reads memory by its address."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from plait.order.grouping import offsets_of
from plait.rows.buffers import to_arrow
from plait.rows.ragged import RaggedArray

# By the types' ids, since pyarrow hashes a type through its text.
_WIDE = {pa.string().id: pa.large_string(), pa.binary().id: pa.large_binary()}
BYTES = {*_WIDE, *(kind.id for kind in _WIDE.values())}
_ROOM = 1.25  # in the output, against pieces of the mean size: growing it would copy it again


class Copier:
    """Copies any range of some rows, in one call that does not hold the GIL.

    Arrow's `take` does that if it is shown one array that has the spans as its odd values. It reads only the values
    taken, and sizes its output from the array's two ends. All else is prepared once, because each NumPy call lets
    go of the GIL too, and getting it back costs more than the call.
    """

    def __init__(self, kind: pa.DataType, dtype: np.dtype[Any], pieces: RaggedArray) -> None:
        self._kind, self._dtype, self._bounds = kind, dtype, pieces.bounds
        addresses, sizes, owners = pieces.fields
        offsets, values = offsets_of(sizes), 2 * len(sizes) + 1
        self._offsets = (offsets if pieces.bounds is None else offsets[pieces.bounds]) // dtype.itemsize
        if offsets[-1]:
            base, edges = int(addresses.min()), np.empty(values + 1, np.int64)
            np.subtract(addresses, base, out=edges[1:-1:2])
            np.add(edges[1:-1:2], sizes, out=edges[2:-1:2])
            edges[0], edges[-1] = 0, values * (int(_ROOM * offsets[-1]) // len(sizes) + 1)
            memory = pa.foreign_buffer(base, int(edges.max()), owners)
            self._everything = pa.Array.from_buffers(pa.large_binary(), values, [None, pa.py_buffer(edges), memory])
            self._odd = to_arrow(np.arange(1, values, 2))

    def copy(self, start: int, stop: int, wide: bool = False) -> pa.Array:
        """The rows in fresh memory, as an array of their own type, or of its 64-bit twin if asked or needed."""
        kind, size = self._kind, int(self._offsets[stop] - self._offsets[start])
        first, last = (start, stop) if self._bounds is None else self._bounds[[start, stop]].tolist()
        joined = self._everything.take(self._odd[first:last]).buffers()[2] if size else bytearray()
        data = np.frombuffer(joined, self._dtype, size)
        if isinstance(kind, pa.FixedSizeListType):
            return pa.Array.from_buffers(kind, stop - start, [None], children=[to_arrow(data)])
        narrow = kind.id in _WIDE or isinstance(kind, pa.ListType)
        if narrow and (wide or size >= 2**31):
            kind, narrow = _WIDE.get(kind.id) or pa.large_list(kind.value_field), False
        offsets = self._offsets[start : stop + 1] - self._offsets[start]
        buffers = [None, pa.py_buffer(offsets.astype(np.int32) if narrow else offsets)]
        if kind.id in BYTES:
            return pa.Array.from_buffers(kind, stop - start, [*buffers, pa.py_buffer(data)])
        return pa.Array.from_buffers(kind, stop - start, buffers, children=[to_arrow(data)])
