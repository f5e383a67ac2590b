"""A batch's columns of lists, seen through NumPy whatever the batch's format."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from plait.errors import ConfigError, DataError
from plait.rows.arrays import rows_of, shape_of
from plait.rows.buffers import is_list, numpy_dtype, offsets_in, to_arrow, to_numpy

Array = npt.NDArray[Any]


def columns_of(batch: Any, collate: str) -> dict[str, Any]:
    if isinstance(batch, pa.Table):
        return dict(zip(batch.column_names, batch.columns, strict=True))
    if not isinstance(batch, Mapping):
        raise ConfigError(f"{collate} takes a dict of columns or an Arrow table, not a {type(batch).__name__}.")
    return dict(batch)


@dataclass
class RaggedColumn:
    """One ragged column, seen through NumPy whatever its format."""

    lengths: Array
    integers: bool
    flat: Callable[[], Array]  # the rows, joined; not called for counting
    restore: Callable[[Array], Any]  # [rows, width], back in the column's format


@dataclass
class RaggedArrays(RaggedColumn):
    """Rows with several axes, of which `axis` has been moved to the front."""

    axis: int


def arrays_in(name: str, column: Any) -> tuple[list[Array], Callable[[Array], Any]]:
    """The rows of a column of arrays, and what gives an array the column's format."""
    arrow = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else None
    cells = column if isinstance(column, list | tuple) or np.ndim(column) else []
    if arrow is not None:
        cells = rows_of(arrow) if shape_of(arrow.type) else arrow.to_pylist()
    if any(cell is None for cell in cells):
        raise _missing_value_error(name)
    if any(getattr(cell, "requires_grad", False) for cell in cells):
        raise ConfigError(f"{name!r} would be cut off from its gradient. Detach it, or use torch's pad_sequence.")
    arrays = []
    with suppress(TypeError, ValueError, RuntimeError):
        arrays = [_joined([cell], cell) for cell in cells]
    if len({each.ndim for each in arrays}) != 1 or any(each.dtype.kind not in "biuf" for each in arrays):
        raise ConfigError(f"Pad names {name!r}, but its rows are not flat lists of numbers, or arrays of one rank.")
    return arrays, _restorer(cells[0]) if arrow is None else to_arrow


def as_ragged(name: str, column: Any, expected: bool, columns: Mapping[str, Any]) -> RaggedColumn | None:
    """None for a column to pass through. A rectangular or empty one is padded only if its name made that `expected`."""
    if isinstance(column, pa.ChunkedArray):
        return _arrow_as_ragged(name, column.combine_chunks(), expected)
    if not isinstance(column, list | tuple) and not (expected and getattr(column, "ndim", 0) == 2):
        return None
    if not len(column):
        # An empty list shows neither its dtype nor its format, so it is taken for integers in the others' format.
        like = next((each for each in columns.values() if hasattr(each, "ndim")), None)
        nothing = np.zeros(0, np.int64)
        return RaggedColumn(nothing, True, lambda: nothing, _restorer(like)) if expected else None
    rows = [row for row in column if row is not None]
    if not rows or not all(isinstance(row, list | tuple) or getattr(row, "ndim", 0) == 1 for row in rows):
        return None
    # An empty row says nothing of the type: [], np.array([]) and torch.tensor([]) all count as floats.
    filled = [row for row in rows if len(row)] or [row for row in rows if hasattr(row, "dtype")]
    first: Any = next((row for row in filled if hasattr(row, "dtype")), [])
    if hasattr(first, "detach"):
        if any(getattr(row, "requires_grad", False) for row in filled):
            raise ConfigError(f"{name!r} would be cut off from its gradient. Detach it, or use torch's pad_sequence.")
        dtype_code = "f" if first.is_floating_point() else "b" if str(first.dtype) == "torch.bool" else "i"
    elif hasattr(first, "dtype"):
        dtype_code = first.dtype.kind
    else:
        types = set(map(type, chain.from_iterable(filled)))
        if not all(issubclass(each, numbers.Real | None) for each in types) or not (types or expected):
            return None
        if type(None) in types:
            raise _missing_value_error(name)
        dtype_code = "b" if types == {bool} else "i" if all(issubclass(t, numbers.Integral) for t in types) else "f"
    if dtype_code not in "biuf":
        return None
    if len(rows) < len(column):
        raise _missing_value_error(name)
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    return RaggedColumn(lengths, dtype_code in "iu", lambda: _joined(filled, first), _restorer(first))


def _joined(rows: list[Any], like: Any) -> Array:
    if not hasattr(like, "detach"):
        return np.concatenate(rows or [np.arange(0)])
    torch = sys.modules["torch"]
    whole = torch.cat([row if hasattr(row, "detach") else torch.tensor(row, device=like.device) for row in rows])
    flat: Array = (whole.float() if str(whole.dtype) == "torch.bfloat16" else whole).numpy(force=True)
    return flat


def _restorer(like: Any) -> Callable[[Array], Any]:
    if not hasattr(like, "detach"):
        return lambda array: array if hasattr(like, "dtype") else array.tolist()
    torch = sys.modules["torch"]
    return lambda array: torch.from_numpy(array).to(
        like.device, like.dtype if like.dtype == torch.bfloat16 and array.dtype.kind == "f" else None
    )


def _arrow_as_ragged(name: str, column: Any, expected: bool) -> RaggedColumn | None:
    if not is_list(column.type) or (isinstance(column.type, pa.FixedSizeListType) and not expected):
        return None
    if (dtype := numpy_dtype(column.type.value_type)) is None:
        return None
    values = column.flatten()
    if column.null_count or values.null_count:
        raise _missing_value_error(name)
    return RaggedColumn(np.diff(offsets_in(column)), dtype.kind in "iu", lambda: to_numpy(values), to_arrow)


def _missing_value_error(name: str) -> DataError:
    return DataError(
        f"{name!r} has a missing value, which cannot be padded. Filter out such rows, or leave the column "
        f"as it is with values={{{name!r}: None}}."
    )
