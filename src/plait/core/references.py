"""References: rows that say where their data lies, and hold none of it.

Ops that only arrange rows run over references, and the loader then fetches the few that its rank serves. A reference
has its origins, a column for each measure that a later op has asked for, and an owner. The owner is whatever the op
that made the reference needs to fetch it, such as the block that it lies in.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from plait.order.grouping import groups
from plait.order.hashing import Ints
from plait.rows import Column, Origins, Rows
from plait.rows.column import NumpyColumn

OWNER, PLACE = "\0owner", "\0place"  # no file has such column names. A place is the row's number within its owner.


def references(origins: Origins, owners: Any = None, measures: Mapping[str, npt.NDArray[Any]] | None = None) -> Rows:
    """`owners` is an array with one for each row, or one owner for them all."""
    if not isinstance(owners, np.ndarray):
        owner, owners = owners, np.empty(len(origins), object)
        owners.fill(owner)
    arrays = {OWNER: owners, PLACE: np.arange(len(origins)), **(measures or {})}
    return Rows({name: NumpyColumn(values) for name, values in arrays.items()}, origins)


def values_of(rows: Rows, name: str) -> npt.NDArray[Any]:
    column: Column = rows.columns[name]
    assert isinstance(column, NumpyColumn)
    return column.values


def by_owner(rows: Rows) -> list[Ints]:
    """The places of the rows that share an owner, for each owner."""
    ids = np.fromiter(map(id, values_of(rows, OWNER)), np.int64, len(rows))
    return [places for _, places in groups(np.unique(ids, return_inverse=True)[1])]


def without_measure(name: str, rows: Rows) -> Rows:
    """An op takes its own measure off again, so that all the sources of a mix give the same columns."""
    return Rows({key: column for key, column in rows.columns.items() if key != name}, rows.origins)
