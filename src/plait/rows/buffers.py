"""NumPy and Arrow arrays over the same memory. pyarrow's own conversions would import pandas."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_LARGE = {dtype.id for dtype in (pa.large_string(), pa.large_binary(), pa.large_list(pa.null()))}


@cache
def numpy_dtype(dtype: pa.DataType) -> np.dtype[Any] | None:
    """NumPy's type for Arrow's numbers and booleans."""
    if pa.types.is_boolean(dtype):
        return np.dtype(bool)
    if pa.types.is_integer(dtype) or pa.types.is_floating(dtype):
        code = "f" if pa.types.is_floating(dtype) else "i" if pa.types.is_signed_integer(dtype) else "u"
        return np.dtype(f"{code}{dtype.byte_width}")
    return None


def with_leaves(dtype: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """The same structs, maps and lists, with every other type in them changed."""

    def changed(field: pa.Field) -> pa.Field:
        return field.with_type(with_leaves(field.type, change))

    if pa.types.is_struct(dtype):
        return pa.struct(list(map(changed, dtype)))
    if pa.types.is_map(dtype):
        return pa.map_(changed(dtype.key_field), changed(dtype.item_field), dtype.keys_sorted)
    if is_list(dtype):
        item = changed(dtype.value_field)
        return pa.large_list(item) if pa.types.is_large_list(dtype) else pa.list_(item, getattr(dtype, "list_size", -1))
    return change(dtype)


def without_view_dictionaries(dtype: pa.DataType) -> pa.DataType:
    """Arrow can do little with a dictionary of string views, which is polars' Categorical, but cast it to this."""

    def plain(leaf: pa.DataType) -> pa.DataType:
        has_views = pa.types.is_dictionary(leaf) and pa.types.is_string_view(leaf.value_type)
        return pa.dictionary(leaf.index_type, pa.string(), leaf.ordered) if has_views else leaf

    return dtype if (changed := with_leaves(dtype, plain)) == dtype else changed


def is_list(dtype: pa.DataType) -> bool:
    return isinstance(dtype, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def to_numpy(array: pa.Array) -> npt.NDArray[Any]:
    """The values of an array of numbers or booleans that has no nulls."""
    dtype = numpy_dtype(array.type)
    if not len(array):
        return np.empty(0, dtype)
    data, start, stop = array.buffers()[1], array.offset, array.offset + len(array)
    if dtype == np.dtype(bool):
        return np.unpackbits(np.frombuffer(data, np.uint8), count=stop, bitorder="little")[start:].view(bool)
    return np.frombuffer(data, dtype, stop)[start:]


def to_arrow(values: npt.NDArray[Any]) -> pa.Array:
    """An array of numbers or booleans; further axes become lists of fixed size."""
    if values.ndim > 1:
        inner = to_arrow(values.reshape(values.shape[0] * values.shape[1], *values.shape[2:]))
        dtype = pa.list_(inner.type, values.shape[1])
        return pa.Array.from_buffers(dtype, len(values), [None], children=[inner])
    native = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    data = np.packbits(native, bitorder="little") if native.dtype == bool else native
    return pa.Array.from_buffers(pa.from_numpy_dtype(native.dtype), len(values), [None, pa.py_buffer(data)])


def offsets_in(array: pa.Array) -> npt.NDArray[np.int64]:
    """Where each list or string starts among the array's values, and last where they end."""
    start, stop = array.offset, array.offset + len(array) + 1
    if isinstance(array.type, pa.FixedSizeListType):
        offsets: npt.NDArray[np.int64] = np.arange(start, stop) * array.type.list_size
        return offsets
    if not len(array):
        return np.zeros(1, np.int64)
    dtype = np.int64 if array.type.id in _LARGE else np.int32
    return np.frombuffer(array.buffers()[1], dtype, stop)[start:].astype(np.int64)
