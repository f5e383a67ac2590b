"""The Arrow type of arrays whose shapes differ from row to row, such as pictures.

Arrays of one axis are plain lists, and arrays of one shape are nested lists of fixed size. Caches store this type.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from plait.order.grouping import offsets_of
from plait.rows.buffers import is_list, numpy_dtype, to_arrow, to_numpy

_NAME = "plait.array"


class ArrayType(pa.ExtensionType):  # type: ignore[misc]
    """Arrow has a like type, which not all versions of pyarrow know. A row reaches Python as a NumPy array."""

    def __init__(self, items: pa.DataType) -> None:
        super().__init__(pa.struct({"data": pa.large_list(items), "shape": pa.large_list(pa.int64())}), _NAME)

    def __hash__(self) -> int:
        return hash(self.storage_type)

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage: pa.DataType, serialized: bytes) -> ArrayType:
        return cls(storage[0].type.value_type)

    def __arrow_ext_scalar_class__(self) -> type:
        return _ArrayScalar


class _ArrayScalar(pa.ExtensionScalar):  # type: ignore[misc]
    def as_py(self, **_: Any) -> Any:
        if self.value is None:
            return None
        return to_numpy(self.value["data"].values).reshape(self.value["shape"].as_py()).copy()


pa.register_extension_type(ArrayType(pa.uint8()))


def varies(dtype: pa.DataType | None) -> bool:
    """Whether a row of this type is an array of any shape, or a list of them."""
    return isinstance(dtype.value_type if dtype is not None and is_list(dtype) else dtype, ArrayType)


def stacked_type(items: pa.DataType, shape: tuple[int, ...]) -> pa.DataType:
    """Nested lists of fixed size. The name of their field makes a row reach Python as an array, even from a cache."""
    return pa.list_(pa.field(_NAME, stacked_type(items, shape[1:])), shape[0]) if shape else items


def is_stacked(dtype: pa.DataType | None) -> bool:
    return isinstance(dtype, pa.FixedSizeListType) and dtype.value_field.name == _NAME


SAMPLES = pa.list_(pa.field(_NAME, pa.float32()))  # the field's name marks a row as one recording, and no list of items


def is_samples(dtype: pa.DataType | None) -> bool:
    return isinstance(dtype, pa.ListType) and dtype.value_field.name == _NAME


def shape_of(dtype: pa.DataType) -> tuple[int, ...]:
    """The sizes of nested lists of fixed size."""
    return (dtype.list_size, *shape_of(dtype.value_type)) if isinstance(dtype, pa.FixedSizeListType) else ()


def joint_array_type(dtypes: Collection[pa.DataType]) -> ArrayType | None:
    """The type for arrays of several axes that were stored in these differing types; None for any other types."""
    items = set(map(_item_type, dtypes))
    return ArrayType(*items) if len(dtypes) > 1 and len(items) == 1 and None not in items else None


def _item_type(dtype: pa.DataType) -> pa.DataType | None:
    if isinstance(dtype, ArrayType):
        return dtype.storage_type[0].type.value_type
    for _ in (shape := shape_of(dtype)):
        dtype = dtype.value_type
    return dtype if len(shape) > 1 and numpy_dtype(dtype) else None


def rows_of(array: pa.Array) -> list[npt.NDArray[Any] | None]:
    """Each row of nested lists of fixed size, as a NumPy array."""
    shape, items = shape_of(array.type), array
    for _ in shape:
        items = items.flatten()  # which leaves out the null rows
    rows = iter(to_numpy(items).reshape(len(array) - array.null_count, *shape).copy())
    return [next(rows) if valid else None for valid in array.is_valid().to_pylist()]


def shapes_differ(values: Collection[Any]) -> bool:
    """Whether these are arrays or tensors of several axes that cannot be stacked, or lists of any such arrays."""
    first = next((value for value in values if value is not None and (type(value) is not list or value)), None)
    if type(first) is list:
        return getattr(first[0], "ndim", 0) > 1
    return getattr(first, "ndim", 0) > 1 and len({getattr(value, "shape", None) for value in values}) > 1


def are_arrays(values: Iterable[Any]) -> bool:
    """Whether all are arrays, tensors, lists of them, or missing."""
    items = (item for value in values for item in (value if type(value) is list else [value]) if item is not None)
    return all(getattr(item, "ndim", 0) > 0 for item in items)


@cache
def is_narrow_float(dtype: Any) -> bool:
    """Whether it is bfloat16 or a float of 8 bits or fewer, from torch or ml_dtypes. Arrow has no such types."""
    name = str(dtype).removeprefix("torch.")
    return name == "bfloat16" or (name.startswith("float") and "_e" in name)


def as_numpy(value: Any) -> npt.NDArray[Any]:
    """An array or a tensor, with narrow floats as float32, which holds all their values."""
    if is_narrow_float(getattr(value, "dtype", None)):
        return np.asarray(value.float() if hasattr(value, "float") else value, np.float32)
    return np.asarray(value)


def alike_arrays(arrays: Sequence[npt.NDArray[Any]]) -> Sequence[npt.NDArray[Any]]:
    """Raises TypeError if joining them would turn True and False into numbers."""
    if len({array.dtype == bool for array in arrays}) > 1:
        raise TypeError("some hold True and False, and others numbers")
    return arrays


def to_varying(values: Collection[Any], hint: pa.DataType | None = None) -> pa.Array:
    """Arrays, or lists of arrays, as an Arrow array. `hint` is its type if there is no array to show that."""
    missing = np.array([value is None for value in values], bool)
    present = [value for value in values if value is not None]

    def lists(sizes: list[int], items: pa.Array) -> pa.Array:
        lengths = np.zeros(len(values), np.int64)
        lengths[~missing] = sizes
        return pa.LargeListArray.from_arrays(to_arrow(offsets_of(lengths)), items, mask=to_arrow(missing))

    if not present:
        return pa.nulls(len(values), hint)
    if all(type(value) is list for value in present):
        items = [item for value in present for item in value]
        return lists(list(map(len, present)), to_varying(items, getattr(hint, "value_type", hint)))
    arrays = alike_arrays(list(map(as_numpy, present)))
    if any(array.dtype.kind not in "biuf" for array in arrays):
        raise TypeError("only arrays of numbers may differ in shape")
    data = to_arrow(np.concatenate([array.ravel() for array in arrays]))
    sides = to_arrow(np.array([side for array in arrays for side in array.shape], np.int64))
    fields = [lists([array.size for array in arrays], data), lists([array.ndim for array in arrays], sides)]
    return ArrayType(data.type).wrap_array(
        pa.StructArray.from_arrays(fields, ["data", "shape"], mask=to_arrow(missing))
    )


def each_array(function: Callable[[Any], Any], value: Any) -> Any:
    """A row of a column of arrays, with `function` applied to its array or to each in its list."""
    if type(value) is list:
        return [each_array(function, item) for item in value]
    return function(value) if hasattr(value, "ndim") else value
