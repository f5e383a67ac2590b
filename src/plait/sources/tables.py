"""Lists, dicts of columns and other libraries' tables, as sources."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from plait.errors import ConfigError, DataError, first_bad_row
from plait.rows.arrays import as_numpy
from plait.rows.buffers import to_arrow
from plait.rows.json_values import has_objects, json_array
from plait.rows.objects import UNTYPED, typed
from plait.sources.memory import TableSource


def source_of(rows: Any) -> TableSource | None:
    """None for a map-style dataset."""
    if isinstance(rows, pa.Table | pa.RecordBatch):
        return _from_table(rows)
    if hasattr(rows, "with_format") and hasattr(rows, "format"):  # a Hugging Face Dataset
        return (
            None
            if rows.format["type"] == "custom"
            else _from_table(rows.with_format("arrow", rows.format["columns"])[:])
        )
    if hasattr(rows, "__arrow_c_stream__"):
        return _from_table(rows)
    if isinstance(rows, Mapping):
        return _from_columns(rows)
    if isinstance(rows, str | bytes) or not (isinstance(rows, Iterable) or hasattr(rows, "__getitem__")):
        raise ConfigError(
            f"from_rows takes dicts, a dict of columns, a table or a map-style dataset, not {rows!r:.80}. "
            "For files, use read."
        )
    if not isinstance(rows, list | tuple) and hasattr(rows, "__len__") and hasattr(rows, "__getitem__"):
        return None
    records = list(rows)
    for index, record in enumerate(records):
        if not isinstance(record, Mapping) or not record:
            raise ConfigError(f"from_rows, row {index + 1}: a row must be a dict with keys, not {record!r:.80}.")
    names = dict.fromkeys(name for record in records for name in record)
    return _from_columns({name: [record.get(name) for record in records] for name in names})


def _from_table(rows: Any) -> TableSource:
    table = rows if isinstance(rows, pa.Table) else pa.table(rows)
    if len(set(table.column_names)) < table.num_columns:
        raise DataError(f"from_rows: two columns have one name: {table.column_names}.")
    return TableSource(table)


def _from_columns(columns: Mapping[Any, Any]) -> TableSource:
    for name, values in columns.items():
        if not isinstance(name, str):
            raise ConfigError(f"from_rows: a column's name must be a string, not {name!r}.")
        if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
            raise ConfigError(f"from_rows: column {name!r} must be a list of values, not {values!r:.80}.")
    lengths = {name: len(values) for name, values in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ConfigError(f"from_rows: the columns differ in length: {lengths}.")
    arrays = {name: _array_of(name, values) for name, values in columns.items()}
    texts = {}
    for name, array in arrays.items():
        if array is not columns[name] and has_objects(array.type):
            with suppress(*UNTYPED):  # Arrow takes a few things that JSON does not, such as sets
                texts[name] = json_array(columns[name])
    return TableSource(pa.table(arrays), texts=texts)


def _array_of(name: str, values: Any) -> pa.Array:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, np.ma.MaskedArray):
        return pa.array(values.copy())
    if hasattr(values, "__array__") and (array := as_numpy(values)).dtype.kind in "biuf":
        return to_arrow(array.copy())  # a dataset is immutable, whatever becomes of the caller's array
    values = list(values)
    try:
        return typed(values)
    except UNTYPED as error:
        row, _ = first_bad_row(len(values), lambda count: typed(values[:count])) or (0, error)
        raise DataError(
            f"from_rows, row {row + 1}: {values[row]!r:.80} in column {name!r} has no Arrow type, or none that "
            f"goes with the rows before it ({error})."
        ) from error
