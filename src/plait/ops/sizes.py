"""The size of a row, by which rows of like cost are brought together."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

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
            raise RowError(row, f"cannot group by length: {name!r} is not a list or a number, but {value!r:.80}.")
        sizes[row] = value
    return sizes
