"""`pack(carry=)`: columns that go with whole documents, such as their pictures, and not token by token."""

from __future__ import annotations

from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from plait.order.hashing import Ints
from plait.rows import Column, ObjectColumn
from plait.rows.arrays import ArrayType, is_samples, is_stacked, shape_of
from plait.rows.buffers import is_list
from plait.rows.json_values import JSON


def carried_type(dtype: pa.DataType | None) -> pa.DataType | None:
    """That of the joined lists; None where only the values can tell."""
    if dtype is None or dtype == JSON:
        return None
    if is_samples(dtype):
        return pa.large_list(ArrayType(dtype.value_type))
    if not is_stacked(dtype):
        return pa.large_list(dtype.value_type if is_list(dtype) else dtype)
    for _ in shape_of(dtype):
        dtype = dtype.value_type
    return pa.large_list(ArrayType(dtype))


def carried(column: Column, which: Ints, bounds: Ints) -> Column:
    """Row i has the items of the documents which[bounds[i]:bounds[i + 1]], in that order."""
    items = list(map(_recordings if is_samples(column.dtype) else _items, column.take(which).to_list()))
    joined = [list(chain.from_iterable(items[start:stop])) for start, stop in pairwise(bounds.tolist())]
    return ObjectColumn.of(joined, carried_type(column.dtype))


def _recordings(cell: Any) -> list[Any]:
    return [] if cell is None else [np.asarray(cell, np.float32)]


def _items(cell: Any) -> list[Any]:
    if getattr(cell, "ndim", None) == 1:
        return list(cell.tolist())
    return list(cell) if isinstance(cell, list | tuple) else [] if cell is None else [cell]
