"""Comparing stored rows with computed ones. Floats may differ in their last bits, as they do between machines."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from plait.errors import ConfigError, PlaitError
from plait.rows import Rows

VERDICT = "\0kept"  # in place of a column's name
Differences = dict[str, dict[Any, Any]]  # by column, and then by row: its value now

# A relative tolerance, by the narrowest type that holds both values: a double is often a float32 that was widened.
_TOLERANCES = {np.float16: 4e-3, np.float32: 1e-4, np.float64: 1e-6}


def not_computed(error: PlaitError, cache: str) -> ConfigError:
    return ConfigError(
        *error.args,
        f"That row was computed again to check the cache {cache}. To use the cache without that, pass version=, or "
        "read() the folder.",
    )


def differing_values(then: Rows, now: Rows, name: str, most: int) -> Iterator[tuple[int, Any]]:
    """The first rows that differ in a column, each with its value now. A cache may have widened the type."""
    old, new = (Rows({name: each.columns[name]} if name in each.columns else {}, each.origins) for each in (then, now))
    rows, scale = range(len(now)), 0.0
    if old.columns and new.columns:
        first, second = (each.arrow().column(0).chunk(0) for each in (old, new))
        if first.equals(second):
            return
        if pa.types.is_floating(first.type):  # a number near 0 is as uncertain as the others
            numbers = np.abs(first.drop_null().to_numpy().astype(float))
            scale = float(np.median(numbers[np.isfinite(numbers)])) if np.isfinite(numbers).any() else 0.0
        if first.type == second.type:
            rows = (row for row in rows if not first[row : row + 1].equals(second[row : row + 1]))  # type: ignore[assignment]
    for row in rows:
        if most <= 0:
            return
        (was,), (value,) = (each.slice(row, row + 1).plain_dicts() for each in (old, new))
        if was.keys() != value.keys() or not is_alike(was[name], value[name], scale):
            most -= 1
            yield row, value.get(name)


def is_alike(first: Any, second: Any, scale: float = 0.0) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):  # a cache gives None for the keys that a dict lacks
        return all(is_alike(first.get(key), second.get(key)) for key in {**first, **second})
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        if len(first) != len(second):
            return False
        types = {*map(type, first), *map(type, second)}
        return _are_close(first, second, 0.0) if types == {float} else all(map(is_alike, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return _are_close([first], [second], scale)
    return bool(first == second)


def _are_close(first: Any, second: Any, scale: float) -> bool:
    both = np.array([first, second])
    finite = both[np.isfinite(both)]
    with np.errstate(over="ignore"):
        tolerance = next(each for dtype, each in _TOLERANCES.items() if (finite.astype(dtype) == finite).all())
    if not (finite % 1).any():  # whole numbers have no last bits to lose
        tolerance = 0.0
    return np.allclose(both[0], both[1], rtol=0, atol=tolerance * np.abs(finite).max(initial=scale), equal_nan=True)
