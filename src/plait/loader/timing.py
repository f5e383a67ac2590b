"""The step at which each entry of a run's schedules begins.

They are worked out together, since the tokens served depend on both the batch size and the length, and each of those
may have a schedule in tokens itself.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from plait.core import Entries

SIZES, LENGTHS = "sizes", "lengths"


class Entry(NamedTuple):
    earliest: int  # a step
    unit: str
    at: int  # in that unit
    value: Any


def entries_from(step: int, plan: Entries) -> list[Entry]:
    return [Entry(step, plan.unit, count, value) for count, value in plan.values]


def steps_of(schedules: Mapping[Hashable, Sequence[Entry]]) -> dict[Hashable, list[tuple[int, Any]]]:
    """Each schedule as (first step, value). One is called SIZES and, if any counts tokens, one LENGTHS."""
    waiting = {name: deque(entries) for name, entries in schedules.items()}
    begun: dict[Hashable, dict[int, Any]] = {name: {} for name in schedules}
    served = {"steps": 0, "rows": 0, "tokens": 0}
    now: dict[Hashable, Any] = {LENGTHS: 1}
    while True:
        for name, entries in waiting.items():
            while entries and entries[0].earliest <= served["steps"] and entries[0].at <= served[entries[0].unit]:
                now[name] = begun[name][served["steps"]] = entries.popleft().value
        if not (firsts := [entries[0] for entries in waiting.values() if entries]):
            return {name: list(phases.items()) for name, phases in begun.items()}
        in_a_step = {"steps": 1, "rows": now[SIZES], "tokens": now[SIZES] * now[LENGTHS]}
        steps = min(
            max(earliest - served["steps"], -((served[unit] - count) // in_a_step[unit]))
            for earliest, unit, count, _ in firsts
        )
        served = {unit: count + steps * in_a_step[unit] for unit, count in served.items()}
