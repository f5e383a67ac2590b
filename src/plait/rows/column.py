"""The protocol of a column, and its plainest kinds. The others are in spans, objects, encoded, files and written."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from plait.errors import RowError, first_bad_row
from plait.order.grouping import sizes_of
from plait.order.hashing import Ints
from plait.rows.arrays import is_stacked, rows_of
from plait.rows.buffers import is_list, offsets_in, to_arrow
from plait.rows.json_values import has_objects, holds, null_fields, parser_of, without_nulls

FilledKeys = npt.NDArray[np.object_]  # a frozenset for each row


class Column:
    """An immutable column. This is not an ABC because that would make `isinstance` several times slower."""

    __slots__ = ()

    dtype: pa.DataType  # for Python objects only a hint, and perhaps None

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def take(self, rows: Ints) -> Column: ...

    @abstractmethod
    def slice(self, start: int, stop: int) -> Column: ...

    @abstractmethod
    def arrow(self) -> pa.Array: ...

    def to_list(self) -> list[Any]:
        return rows_of(self.arrow()) if is_stacked(self.dtype) else pylist(self.arrow())

    def filled_keys(self) -> FilledKeys | None:
        """Each row's keys whose None may stand for a missing key, since a struct has every key in every row."""
        if not has_objects(self.dtype) or not (nulls := list(null_fields(self.arrow(), np.arange(len(self))))):
            return None
        filled = np.full(len(self), frozenset(), object)
        for name, rows in nulls:
            filled[rows] |= frozenset([name])
        return filled

    def original(self) -> list[Any]:
        """The values without the nulls that a struct has filled in, and so as near as can be to what was written."""
        values, filled = self.to_list(), self.filled_keys()
        if filled is None:
            return values
        return [without_nulls(value, keys) if keys else value for value, keys in zip(values, filled, strict=True)]

    def lengths(self) -> Ints:
        """The length of each row's list, and -1 where it has none."""
        if not is_list(self.dtype):
            return np.full(len(self), -1)
        array = self.arrow()
        missing = array.is_null().to_pylist() if array.null_count else False
        return np.where(missing, -1, sizes_of(offsets_in(array)))

    def compact(self) -> Column:
        """The same values in memory of their own, so that they do not keep whole blocks alive."""
        return self


class ArrowColumn(Column):
    """An Arrow array, copied as it moves: numbers, nested values, and anything with nulls."""

    __slots__ = ("array", "dtype")

    def __init__(self, array: pa.Array) -> None:
        self.array, self.dtype = array, array.type

    def __len__(self) -> int:
        return len(self.array)

    @property
    def nbytes(self) -> int:
        return int(self.array.get_total_buffer_size())

    def take(self, rows: Ints) -> ArrowColumn:
        try:
            return ArrowColumn(self.array.take(to_arrow(rows)))
        except pa.ArrowNotImplementedError:  # views and run-end encoding, at any depth
            return ArrowColumn(pa.concat_arrays([self.array[:0], *(self.array[i : i + 1] for i in rows.tolist())]))

    def slice(self, start: int, stop: int) -> ArrowColumn:
        return ArrowColumn(self.array[start:stop])

    def arrow(self) -> pa.Array:
        return self.array


class NumpyColumn(Column):
    """One number or object for each row, which only plait itself looks at. A number may stand for a list's length."""

    __slots__ = ("values",)

    def __init__(self, values: npt.NDArray[Any]) -> None:
        self.values = values

    def __len__(self) -> int:
        return len(self.values)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def take(self, rows: Ints) -> NumpyColumn:
        return NumpyColumn(self.values[rows])

    def slice(self, start: int, stop: int) -> NumpyColumn:
        return NumpyColumn(self.values[start:stop])

    def arrow(self) -> pa.Array:
        return to_arrow(self.values)

    def lengths(self) -> Ints:
        return self.values


def pylist(array: pa.Array, first_row: int = 0) -> list[Any]:
    """Bad values of Parquet and Arrow files show up here, since checking them when read would touch every byte."""
    try:
        values: list[Any] = array.to_pylist()
    except (ValueError, OverflowError) as failure:
        row, error = first_bad_row(len(array), lambda count: array[:count].to_pylist()) or (0, failure)
        what = "its text is not UTF-8" if isinstance(error, UnicodeError) else f"Python has no such {array.type}"
        raise RowError(first_row + row, f"{what} ({error}).") from None
    if holds(array.type, pa.JsonType):
        parse = parser_of(array.type)
        for row, value in enumerate(values):
            try:
                values[row] = parse(value)
            except (ValueError, RecursionError) as error:
                raise RowError(first_row + row, f"a value of Arrow's JSON type is not valid JSON ({error}).") from None
    return values
