"""A value that changes in the course of a run: a mix's weights, the length of packed rows, or the batch size."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

from plait.core.names import by_name
from plait.errors import ConfigError, is_number, one_of, whole_number, wrong

NO_TOKEN_COUNT = (
    'unit="tokens" needs rows that are all packed to one length, since no rank knows how long the other ranks\' rows '
    'are. Pack each source, or use unit="rows".'
)


class Entries(NamedTuple):
    """A schedule as plain data. Each value holds from its count until the next one's."""

    unit: str
    values: list[tuple[int, Any]]


class Schedule:
    """A mix's weights, a pack's length or a batch size that changes as a run goes on.

    Without a loader, as in `Dataset.head`, a step is one row, and only the first length is given.

    Args:
        weights: `{step: value}`, with an entry at 0. Each holds until the next. The values are all dicts of weights or
            all numbers, and a batch size must be a multiple of the lanes.
        unit: What the keys count: "steps", or the "rows" or packed "tokens" that the whole job has been served. An
            entry begins at the first step that starts at or past its key.

    Example:
        >>> loader = plait.Loader(plait.from_rows({"n": range(8)}), plait.Schedule({0: 2, 2: 4}))
        >>> [len(batch["n"]) for batch in loader]
        [2, 2, 4]
    """

    def __init__(self, weights: Mapping[Any, Any], *, unit: str = "steps") -> None:
        if not isinstance(weights, Mapping):
            raise ConfigError(f"A Schedule takes a dict of step: value, not {weights!r}.")
        unit = one_of("unit", unit, ("steps", "rows", "tokens"))
        values = sorted(((_count(at, unit), _value(each)) for at, each in weights.items()), key=lambda pair: pair[0])
        if not values or values[0][0] != 0:
            raise ConfigError(f"A Schedule needs weights, or a length or a size, for {unit[:-1]} 0.")
        if len({type(value) for _, value in values}) > 1:
            raise ConfigError("A Schedule's values must be all dicts of weights, or all numbers.")
        self._entries = Entries(unit if len(values) > 1 else "steps", values)

    def __repr__(self) -> str:
        return format_schedule(self._entries)


def format_schedule(entries: Entries) -> str:
    unit = "" if entries.unit == "steps" else f", unit={entries.unit!r}"
    return f"Schedule({dict(entries.values)}{unit})"


def scheduled_numbers(name: str, value: Any) -> Entries:
    """The argument `name`, which is a whole number or a Schedule of them."""
    if not isinstance(value, Schedule):
        if isinstance(value, Mapping):
            raise wrong(name, f"A {name} that changes goes in plait.Schedule({{step: {name}}}).")
        return Entries("steps", [(0, whole_number(name, value))])
    unit, values = value._entries
    return Entries(unit, [(at, whole_number(name, each)) for at, each in values])


def checked_weights(weights: Any) -> dict[str, float]:
    if not isinstance(weights, Mapping):
        raise ConfigError(f"weights must be a dict of name: weight, a Schedule or 'tokens', not {weights!r}.")
    for name, weight in weights.items():
        if isinstance(name, int) and isinstance(weight, Mapping):
            raise ConfigError("Weights that change by step go in plait.Schedule({step: weights}).")
        if not is_number(weight) or weight < 0:
            hint = " Call float() on it." if getattr(weight, "ndim", None) == 0 and not isinstance(weight, Real) else ""
            raise wrong(name, f"The weight of {name!r} must be a finite number of 0 or more, not {weight!r}.{hint}")
    if sum(map(float, weights.values())) == math.inf:
        raise ConfigError("These weights are too large to add up. Only their ratios count, so scale them down.")
    if not any(weights.values()):
        raise ConfigError(f"At least one weight must be above 0, but they are {dict(weights)}.")
    return {name: float(weight) for name, weight in by_name(weights).items()}


def _count(at: Any, unit: str) -> int:
    is_whole_float = unit != "steps" and isinstance(at, float) and at.is_integer()  # such as 2e12
    return whole_number(f"A Schedule's {unit[:-1]}", int(at) if is_whole_float else at, 0)


def _value(value: Any) -> Any:
    return whole_number("A Schedule's length or size", value) if is_number(value) else checked_weights(value)
