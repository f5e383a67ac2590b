"""From spans back to Arrow arrays. This is the only place that reads memory by its address."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from plait.order.grouping import offsets_of
from plait.rows.buffers import to_arrow
from plait.rows.pieces import Pieces

_WIDE = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}
BYTES = {*_WIDE, *_WIDE.values()}


def copied(kind: pa.DataType, dtype: np.dtype[Any], pieces: Pieces, wide: bool) -> pa.Array:
    """The rows in fresh memory, as an array of their own type, or of its 64-bit twin if asked or needed."""
    offsets = offsets_of(pieces.fields[1])
    size = int(offsets[-1])
    data = np.frombuffer(_joined(pieces, size) if size else bytearray(), dtype, size // dtype.itemsize)
    if isinstance(kind, pa.FixedSizeListType):
        return pa.Array.from_buffers(kind, len(pieces), [None], children=[to_arrow(data)])
    narrow = kind in _WIDE or isinstance(kind, pa.ListType)
    if narrow and (wide or len(data) >= 2**31):
        kind, narrow = _WIDE.get(kind) or pa.large_list(kind.value_field), False
    offsets = (offsets if pieces.bounds is None else offsets[pieces.bounds]) // dtype.itemsize
    buffers = [None, pa.py_buffer(offsets.astype(np.int32) if narrow else offsets)]
    if kind in BYTES:
        return pa.Array.from_buffers(kind, len(pieces), [*buffers, pa.py_buffer(data)])
    return pa.Array.from_buffers(kind, len(pieces), buffers, children=[to_arrow(data)])


def _joined(pieces: Pieces, size: int) -> pa.Buffer:
    """All spans end to end, in one call that does not hold the GIL.

    Arrow's `take` does that if it is shown one array that has the spans as its odd values. It reads only the values
    taken, and sizes its output from the array's two ends.
    """
    addresses, sizes, owners = pieces.fields
    base, values = int(addresses.min()), 2 * len(sizes) + 1
    edges = np.empty(values + 1, np.int64)
    edges[0], edges[-1] = 0, values * -(-size // len(sizes))
    np.subtract(addresses, base, out=edges[1:-1:2])
    np.add(edges[1:-1:2], sizes, out=edges[2:-1:2])
    memory = pa.foreign_buffer(base, int(edges.max()), owners)
    everything = pa.Array.from_buffers(pa.large_binary(), values, [None, pa.py_buffer(edges), memory])
    return everything.take(to_arrow(np.arange(1, values, 2))).buffers()[2]
