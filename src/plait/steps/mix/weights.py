"""A mix's weights: fixed, by size, or on a schedule."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from plait.core import Step, WeightPhases
from plait.errors import ConfigError, suggest, whole_number, wrong


class Schedule:
    """Weights that change by step: `Schedule({0: {"web": 1, "code": 0}, 5000: {"web": 1, "code": 1}})`.

    Each entry holds from its step until the next entry's. The first is at step 0.
    """

    def __init__(self, weights: Mapping[int, Mapping[str, float]]) -> None:
        if not isinstance(weights, Mapping):
            raise ConfigError(f"A Schedule takes a dict of step: weights, not {weights!r}.")
        phases = [(whole_number("A Schedule's step", step, 0), _checked(each)) for step, each in weights.items()]
        self._phases = sorted(phases, key=lambda phase: phase[0])
        if not phases or self._phases[0][0] != 0:
            raise ConfigError("A Schedule needs weights for step 0.")

    def __repr__(self) -> str:
        return f"Schedule({dict(self._phases)})"


def phases_of(weights: Any, sources: Mapping[str, Step], temperature: Any) -> WeightPhases:
    if weights is None:
        return [(0, _by_size(sources, temperature))]
    if temperature is not None:
        raise wrong("temperature", "temperature makes weights from the sources' sizes. Give it or weights, not both.")
    phases = weights._phases if isinstance(weights, Schedule) else [(0, _checked(weights))]
    for _, each in phases:
        for name in each:
            if name not in sources:
                raise wrong(name, f"There is a weight for {name!r}, but no such source. {suggest(name, sources)}")
        if missing := [name for name in sources if name not in each]:
            raise wrong(missing[0], f"Every source needs a weight (0 pauses it), but there is none for {missing}.")
    return [(step, {name: each[name] for name in sources}) for step, each in phases]


def _checked(weights: Any) -> dict[str, float]:
    if not isinstance(weights, Mapping):
        raise ConfigError(f"weights must be a dict of name: weight, or a Schedule, not {weights!r}.")
    for name, weight in weights.items():
        if isinstance(name, int) and isinstance(weight, Mapping):
            raise ConfigError("Weights that change by step go in plait.Schedule({step: weights}).")
        if not _is_number(weight) or weight < 0:
            raise wrong(name, f"The weight of {name!r} must be a finite number of 0 or more, not {weight!r}.")
    if not any(weights.values()):
        raise ConfigError(f"At least one weight must be above 0, but they are {dict(weights)}.")
    return {name: float(weight) for name, weight in weights.items()}


def _by_size(sources: Mapping[str, Step], temperature: Any) -> dict[str, float]:
    if temperature is not None and not (_is_number(temperature) and temperature > 0):
        raise wrong("temperature", f"temperature must be a number above 0, not {temperature!r}.")
    sizes = {}
    for name, source in sources.items():
        size = source.traits.source_rows if source.traits.size is None else source.traits.size
        if size is None:
            raise wrong(name, f"The size of {name!r} is not known, since it is an iterable. Give weights.")
        sizes[name] = float(size)
    largest = max(sizes.values())
    if temperature is None or not largest:
        return sizes if largest else dict.fromkeys(sizes, 1.0)
    # Rounded, since machines differ in the last digits of a power.
    return {name: float(f"{(size / largest) ** (1 / temperature):.9g}") for name, size in sizes.items()}


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
