"""Columns that have one number for each token."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from plait.errors import DataError, RowError
from plait.order.grouping import offsets_of
from plait.order.hashing import Ints
from plait.rows import Column, SpanColumn, column_of
from plait.rows.buffers import is_list
from plait.rows.objects import UNTYPED
from plait.rows.spans import Copier

Array = npt.NDArray[Any]


def numbers_in(name: str, column: Column, advice: str = "") -> SpanColumn:
    """A column as lists of numbers, or the first row that is not one."""
    if isinstance(column, SpanColumn) and hasattr(column.dtype, "value_type"):
        return column
    try:
        array = column.arrow()
        if getattr(array.type, "value_type", None) == pa.null():
            array = array.cast(pa.list_(pa.int64()))
        spans = column_of(array)
        if not isinstance(spans, SpanColumn):  # its buffers may have nulls outside these rows, which a copy lacks
            spans = column_of(pa.concat_arrays([array]))
        if isinstance(spans, SpanColumn) and hasattr(spans.dtype, "value_type"):
            return spans
    except UNTYPED:
        pass
    for index, value in enumerate(column.to_list()):
        try:
            values = np.asarray(value)
        except ValueError:
            values = np.empty(())
        if values.ndim != 1 or values.dtype.kind not in "biuf":
            raise RowError(index, f"{name!r} must be a list of numbers, not {value!r:.80}.{advice}")
    raise DataError(f"The rows of {name!r} hold numbers of types that do not go together.")


def holds_lists(column: Column) -> bool:
    """After a user's function, it goes by the first value that is not missing."""
    if is_list(column.dtype):
        return True
    first = next((value for value in column.to_list() if value is not None), None)
    return isinstance(first, list | tuple) or getattr(first, "ndim", 0) > 0


def values_in(column: SpanColumn) -> Array:
    """A copy of all rows, end to end."""
    return Copier(column).flat(0, len(column))[0]


def lists_of(values: Array, lengths: Ints) -> SpanColumn:
    return SpanColumn.over(pa.large_list(pa.from_numpy_dtype(values.dtype)), values, offsets_of(lengths))


def label_dtype(tokens: np.dtype[Any]) -> np.dtype[Any]:
    """A type for both the tokens and -100."""
    return np.dtype(np.int64) if tokens == np.uint64 else np.promote_types(tokens, np.int32)
