"""A column of Python values, as users' functions and iterables give them.

They stay as they are until a batch or an op needs a type. Typing each read instead would make a batch's
types depend on how far the loader happened to read ahead.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from operator import is_not, methodcaller
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from plait.order.hashing import Ints
from plait.rows.arrays import (
    alike_arrays,
    are_arrays,
    as_numpy,
    each_array,
    is_samples,
    is_stacked,
    shapes_differ,
    to_varying,
    varies,
)
from plait.rows.buffers import is_list, numpy_dtype, offsets_in, to_arrow
from plait.rows.column import Column, FilledKeys
from plait.rows.json_values import has_objects, holds, json_array

UNTYPED = (pa.ArrowException, TypeError, ValueError, OverflowError)  # Arrow has no type for these values
_SCALARS = {np.dtype(code).type for code in np.typecodes["All"]}  # NumPy's own, which Arrow knows


class ObjectColumn(Column):
    __slots__ = ("dtype", "filled", "stack", "values")

    def __init__(
        self, values: npt.NDArray[np.object_], hint: pa.DataType | None, stack: bool, filled: FilledKeys | None = None
    ) -> None:
        self.values = values
        self.filled = filled  # those of the columns that the values were made from
        self.dtype = hint  # the type that the column had before it went through Python
        self.stack = stack  # whether lists of one length form a matrix, as they do after packing

    @staticmethod
    def of(
        values: Sequence[Any], hint: pa.DataType | None = None, stack: bool = False, filled: FilledKeys | None = None
    ) -> ObjectColumn:
        return ObjectColumn(np.fromiter(values, object, len(values)), hint, stack, filled)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def nbytes(self) -> int:
        """A guess, from a few of the values."""
        sample = self.values[:: len(self) // 16 + 1]
        return sum(map(_size_of, sample)) * len(self) // max(1, len(sample))

    def take(self, rows: Ints) -> ObjectColumn:
        return self._at(rows)

    def slice(self, start: int, stop: int) -> ObjectColumn:
        return self._at(np.s_[start:stop])

    def _at(self, rows: Any) -> ObjectColumn:
        filled = None if self.filled is None else self.filled[rows]
        return ObjectColumn(self.values[rows], self.dtype, self.stack, filled)

    def to_list(self) -> list[Any]:
        values: list[Any] = self.values.tolist()
        return values

    def filled_keys(self) -> FilledKeys | None:
        return self.filled

    def by_value(self) -> ObjectColumn:
        """Free to take the type of its values, even if it was JSON-valued before."""
        return ObjectColumn(self.values, None, self.stack) if holds(self.dtype, pa.JsonType) else self

    def lengths(self) -> Ints:
        sized = (list, tuple, range)
        lengths = [len(v) if isinstance(v, sized) or getattr(v, "ndim", 0) > 0 else -1 for v in self.values]
        return np.array(lengths, np.int64)

    def plain(self) -> list[Any]:
        """The values, with lists in place of NumPy arrays and tensors."""
        if varies(self.dtype):
            return [each_array(methodcaller("tolist"), value) for value in self.values]
        return [value.tolist() if hasattr(value, "tolist") else value for value in self.values]

    def is_varying(self) -> bool:
        """Whether it holds arrays that are not to be stacked: their shapes differ, or its type says that they may."""
        return (varies(self.dtype) or shapes_differ(self.values)) and are_arrays(self.values)

    def arrow(self) -> pa.Array:
        if varies(self.dtype) and are_arrays(self.values):
            return to_varying(self.values, self.dtype)
        if holds(self.dtype, pa.JsonType) and not all(map(_is_tokens, self.values)):
            with suppress(*UNTYPED):
                return json_array(self.values)
        array = typed(self.values.tolist())
        if has_objects(self.dtype) and array.type != self.dtype and _is_within(array.type, self.dtype):
            with suppress(*UNTYPED):  # these rows may lack keys that others have
                return pa.array(self.values.tolist(), self.dtype)
        if self.stack and isinstance(array.type, pa.ListType) and len(array) and not array.null_count:
            lengths = np.diff(offsets_in(array))
            if lengths.min() == lengths.max() > 0:
                array = pa.FixedSizeListArray.from_arrays(array.flatten(), int(lengths[0]))
        return array if self.dtype is None else as_before(array, self.dtype)


class StackedColumn(ObjectColumn):
    """The rows of one array that nothing else refers to, so that a batch can be a view of it."""

    __slots__ = ("array",)

    def __init__(self, array: npt.NDArray[Any], dtype: pa.DataType) -> None:
        super().__init__(np.fromiter(array, object, len(array)), dtype, False)
        self.array = array

    def take(self, rows: Ints) -> StackedColumn:
        return StackedColumn(self.array[rows], self.dtype)

    def slice(self, start: int, stop: int) -> StackedColumn:
        return StackedColumn(self.array[start:stop], self.dtype)

    def arrow(self) -> pa.Array:
        return to_arrow(self.array).view(self.dtype)


def _is_tokens(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (isinstance(value, list) and set(map(type, value)) == {int})


def typed(values: Sequence[Any]) -> pa.Array:
    """Python values, NumPy arrays or tensors as an Arrow array. Dicts, or lists, whose contents clash become JSON."""
    try:
        return _in_one_type(values)
    except UNTYPED:
        if any(all(isinstance(value, kind | None) for value in values) for kind in (dict, list)):
            with suppress(*UNTYPED):
                return json_array(values)
        raise


def _in_one_type(values: Sequence[Any]) -> pa.Array:
    if shapes_differ(values) and are_arrays(values):
        return to_varying(values)
    if any(hasattr(each, "__array__") and each not in _SCALARS for each in set(map(type, values))):
        values = [as_numpy(value) if hasattr(value, "__array__") else value for value in values]
        shapes = {getattr(value, "shape", None) for value in values}
        if len(shapes) == 1 and values[0].ndim != 1 and values[0].dtype.kind in "biuf":
            return to_arrow(np.stack(alike_arrays(values)))
        if any(getattr(value, "size", 0) for value in values):  # np.array([]) says float, and means nothing by it
            values = [[] if getattr(value, "shape", None) == (0,) else value for value in values]
    array = pa.array(values)
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    if _has_bool_among_numbers(values, array.type):
        raise TypeError("Arrow would turn True and False into numbers")
    # Arrow would turn text beside bytes into bytes, and drop a time or a zone to match the first date.
    lenient = array.type in (pa.binary(), pa.date32()) or pa.types.is_timestamp(array.type)
    if (
        lenient
        and len({(type(each), getattr(each, "tzinfo", None) is None) for each in values if each is not None}) > 1
    ):
        raise TypeError(f"as {array.type}, some of them would change")
    return array


def _has_bool_among_numbers(values: Iterable[Any], dtype: pa.DataType) -> bool:
    """Arrow refuses that mix only in some orders, and only for some kinds of number."""
    if pa.types.is_struct(dtype):
        dicts = [each for each in values if isinstance(each, dict)]
        return any(_has_bool_among_numbers(map(methodcaller("get", field.name), dicts), field.type) for field in dtype)
    if is_list(dtype):  # an array of numbers is alike throughout, so its first stands for all
        values = filter(_may_have_bools if pa.types.is_integer(dtype.value_type) else partial(is_not, None), values)
        lists = (each if getattr(each, "dtype", "O") == "O" else each[:1] for each in values)
        return _has_bool_among_numbers(chain.from_iterable(lists), dtype.value_type)
    is_number = pa.types.is_floating(dtype) or pa.types.is_integer(dtype) or pa.types.is_decimal(dtype)
    return is_number and not {bool, np.bool_}.isdisjoint(map(type, values))


def _may_have_bools(items: Any) -> bool:
    """Passes quickly over lists of tokens. Arrow refuses True among those, and np.True_ retypes their sum."""
    if type(items) is list and items and type(items[0]) is int:
        with suppress(TypeError, OverflowError), np.errstate(over="ignore"):
            return type(sum(items)) is not int
    return items is not None


def as_before(array: pa.Array, hint: pa.DataType) -> pa.Array:
    """Python has one float and one int. Gives the array its former type if that changes no value."""
    if (is_stacked(hint) or is_samples(hint)) and array.type == hint:  # equal types may differ in their fields' names
        return array.view(hint)
    if array.type == hint or not _alike(array.type, hint):
        return array
    try:
        restored = array.cast(hint)
        back = restored.cast(array.type) if array.null_count < len(array) else array
        same = back.equals(array) or repr(back.to_pylist()) == repr(array.to_pylist())  # NaN != NaN
    except UNTYPED:
        return array
    return restored if same else array


def _is_within(new: pa.DataType, old: pa.DataType) -> bool:
    """Whether the old type has all of the new one's fields, and holds their values."""
    if pa.types.is_struct(new) and pa.types.is_struct(old):
        return all(field.name in old.names and _is_within(field.type, old.field(field.name).type) for field in new)
    if is_list(new) and is_list(old):
        return _is_within(new.value_type, old.value_type)
    return new in (pa.null(), old) or (new, old) == (pa.int64(), pa.float64())


def _alike(new: pa.DataType, old: pa.DataType) -> bool:
    if pa.types.is_null(new):
        return True
    if is_list(new) and is_list(old):
        keeps_shape = isinstance(old, pa.FixedSizeListType) or not isinstance(new, pa.FixedSizeListType)
        return keeps_shape and _alike(new.value_type, old.value_type)
    if new in (pa.int64(), pa.float64()) and numpy_dtype(old):
        return bool(pa.types.is_integer(old) if new == pa.int64() else pa.types.is_floating(old))
    families = pa.types.is_timestamp, pa.types.is_decimal, pa.types.is_duration, pa.types.is_time, pa.types.is_struct
    if any(family(new) and family(old) for family in families):
        return True
    plain = old.value_type if pa.types.is_dictionary(old) else old
    return bool(new == plain or (new, plain) in ((pa.string(), pa.large_string()), (pa.binary(), pa.large_binary())))


def _size_of(value: Any) -> int:
    if isinstance(value, str | bytes):
        return 50 + len(value)
    if isinstance(value, dict):
        return 200 + sum(map(_size_of, value.values()))
    if isinstance(value, list | tuple):
        if len(value) <= 8:  # such as a small id and a large picture
            return 50 + sum(map(_size_of, value))
        return 50 + len(value) * _size_of(value[0])
    if hasattr(value, "nbytes"):
        return 100 + int(value.nbytes)
    if hasattr(value, "getbands"):  # a Pillow image, which keeps most pixels in four bytes
        return 100 + 4 * int(value.width * value.height)
    # An object of unknown size counts as large, so that few are read ahead.
    return 40 if value is None or isinstance(value, int | float) else 20_000
