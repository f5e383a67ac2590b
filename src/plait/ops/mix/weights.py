"""A mix's weights: fixed, by size, or on a schedule."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from plait.core import Op, WeightPhases
from plait.core.schedule import Schedule, checked_weights
from plait.errors import is_number, suggest, wrong
from plait.ops.mix.budget import token_sizes, within_passes


def phases_of(
    weights: Any, sources: Mapping[str, Op], by: str, temperature: Any, budget: Any, max_passes: Any
) -> WeightPhases:
    if isinstance(weights, str) and weights == "tokens":
        sizes = token_sizes(sources, 'weights="tokens"')
        phases = [(0, by_size({name: float(size.tokens) for name, size in sizes.items()}, temperature))]
    elif weights is None:
        phases = [(0, by_size({name: _rows_of(name, source) for name, source in sources.items()}, temperature))]
    else:
        phases = _given_phases(weights, sources, temperature)
    if budget is None and max_passes is None:
        return phases
    if len(phases) > 1:
        raise wrong("budget", "budget and max_passes need fixed weights: a Schedule's tokens depend on the batch size.")
    return [(0, within_passes(phases[0][1], sources, by, budget, max_passes))]


def unit_of(weights: Any) -> str:
    return weights._entries.unit if isinstance(weights, Schedule) else "steps"


def _given_phases(weights: Any, sources: Mapping[str, Op], temperature: Any) -> WeightPhases:
    if temperature is not None:
        raise wrong("temperature", "temperature makes weights from the sources' sizes. Give it or weights, not both.")
    phases = weights._entries.values if isinstance(weights, Schedule) else [(0, weights)]
    phases = [(count, checked_weights(each)) for count, each in phases]
    for _, each in phases:
        for name in each:
            if name not in sources:
                raise wrong(name, f"There is a weight for {name!r}, but no such source. {suggest(name, sources)}")
        if missing := [name for name in sources if name not in each]:
            raise wrong(missing[0], f"Every source needs a weight (0 pauses it), but there is none for {missing}.")
    return [(step, {name: each[name] for name in sources}) for step, each in phases]


def _rows_of(name: str, source: Op) -> float:
    size = source.traits.source_rows if source.traits.size is None else source.traits.size
    if size is None:
        raise wrong(name, f"The size of {name!r} is not known, since it is an iterable. Give weights.")
    return float(size)


def by_size(sizes: dict[str, float], temperature: Any) -> dict[str, float]:
    if temperature is not None and not (is_number(temperature) and temperature > 0):
        raise wrong("temperature", f"temperature must be a number above 0, not {temperature!r}.")
    largest = max(sizes.values())
    if temperature is None or not largest:
        return sizes if largest else dict.fromkeys(sizes, 1.0)
    # Rounded, since machines differ in the last digits of a power.
    return {name: float(f"{(size / largest) ** (1 / temperature):.9g}") for name, size in sizes.items()}
