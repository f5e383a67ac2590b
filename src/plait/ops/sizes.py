"""What is measured of a row to arrange it: its size or cost, and the hash of a value."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
import xxhash

from plait.errors import RowError, is_number
from plait.rows import Column, ObjectColumn


def sizes_of_column(name: str, column: Column) -> npt.NDArray[Any]:
    """For each row a list's length, or a number such as a duration. Raises RowError for anything else."""
    lengths = column.lengths()
    if (lengths >= 0).all():
        return lengths
    values = column.to_list()
    sizes = ObjectColumn.of(values).lengths().astype(float)
    for row in np.flatnonzero(sizes < 0).tolist():
        value = values[row].item() if hasattr(values[row], "item") else values[row]
        if not is_number(value):
            raise RowError(row, f"cannot tell its size: {name!r} is not a list or a number, but {value!r:.80}.")
        sizes[row] = value
    return sizes


def costs_of_column(name: str, column: Column) -> npt.NDArray[Any]:
    sizes = sizes_of_column(name, column)
    if len(negative := np.flatnonzero(sizes < 0)):
        raise RowError(int(negative[0]), f"{name!r} is {sizes[negative[0]]:g}, and a cost cannot be negative.")
    return sizes


def is_texts(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(each, str) for each in value)


def keys_of_column(name: str, column: Column, item: int, items: int) -> npt.NDArray[np.uint64]:
    """A hash of each value, whatever its column's type, or 0 for a missing one. Of a list of texts, it takes one."""
    keys = np.zeros(len(column), np.uint64)
    for row, value in enumerate(column.to_list()):
        values = value if is_texts(value) or (isinstance(value, list) and not value) else [value]
        if len(values) > items:
            raise RowError(row, f"{name!r} has {len(values):,} texts, and distinct compares {items:,}. Keep fewer.")
        value = values[item] if item < len(values) else None
        if value is not None:
            keys[row] = xxhash.xxh3_64_intdigest(_as_bytes(value)) or 1
    return keys


def _as_bytes(value: Any) -> bytes:
    if isinstance(value, str):
        return b"s" + value.encode("utf-8", "surrogatepass")
    if isinstance(value, dict):  # a file is the same under any name
        return _as_bytes(
            value["bytes"] if value.get("bytes") else [part for item in sorted(value.items()) for part in item]
        )
    if getattr(value, "ndim", 0) > 1 or hasattr(value, "getbands"):  # an array, or a picture of Pillow's
        return b"a" + np.asarray(value).tobytes()
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return b"l" + b"".join(xxhash.xxh3_64_digest(_as_bytes(each)) for each in value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return b"b" + value if isinstance(value, bytes) else b"v" + str(value).encode()
