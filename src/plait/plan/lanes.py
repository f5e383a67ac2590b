"""How many lanes a pipeline can have, and gets by default."""

from __future__ import annotations

import math
from collections.abc import Sequence

from plait.errors import StateError, whole_number, wrong
from plait.ops.group_by_length import GroupByLength
from plait.plan.form import Form
from plait.plan.plan import Plan

_DEFAULT_LANES = 16


def choose_lanes(form: Form, batch_sizes: Sequence[int], lanes: int | None) -> int:
    if lanes is None:
        return _most_lanes(batch_sizes) if gains_from_lanes(form) else 1
    if _dividing(batch_sizes, lanes) > 1 and _ends_unevenly(form):
        raise wrong(
            "lanes",
            f"lanes={lanes} cannot work: this pipeline's lanes would end at different steps. Leave lanes out, so "
            "that every rank follows the one stream; or cache() it, or repeat() each source and pass steps=.",
        )
    return int(lanes)


def choose_parts(form: Form, batch_sizes: Sequence[int], lanes: int | None, is_one_stream: bool) -> tuple[int, int]:
    """For batches by cost and content: the lanes that are read, and the parts that a batch is made of.

    Every rank plans whole batches, so the parts can be as many as were asked for even where only one lane can be read.
    """
    parts = (_most_lanes(batch_sizes) if batch_sizes else 1) if lanes is None else _dividing(batch_sizes, lanes)
    return 1 if is_one_stream or _ends_unevenly(form) else choose_lanes(form, batch_sizes, lanes), parts


def _most_lanes(batch_sizes: Sequence[int]) -> int:
    return max(count for count in range(1, _DEFAULT_LANES + 1) if math.gcd(*batch_sizes) % count == 0)


def _dividing(batch_sizes: Sequence[int], lanes: int) -> int:
    lanes = whole_number("lanes", lanes)
    if size := next((size for size in batch_sizes if size % lanes), None):
        raise wrong("lanes", f"lanes={lanes} must divide the global batch size, {size}.")
    return lanes


def check_saved_lanes(plan: Plan, batch_sizes: Sequence[int], lanes: int) -> None:
    kept = f"This state was saved with {lanes} lanes, which a run keeps."
    for size in batch_sizes:
        if size % lanes:
            raise StateError(
                f"{kept} So lanes={lanes} must divide the global batch size, {size}. To resume on another number of "
                "ranks, keep global_batch_size as it was."
            )
    if lanes > 1 and _ends_unevenly(plan.given) and _ends_unevenly(plan.form):
        raise StateError(
            f"{kept} With these sources and weights they would end at different steps. Keep a repeated source in the "
            "mix, with however small a weight, and end the run with steps=."
        )


def gains_from_lanes(form: Form) -> bool:
    """Every lane would go through all of an iterable, and would sort only its own part of each batch."""
    wants_one = form.has_iterable or bool(form.every(GroupByLength))
    return form.root.traits.shuffled and not wants_one and not _ends_unevenly(form)


def _ends_unevenly(form: Form) -> bool:
    by_row = {path: mix for path, mix in form.mixes.items() if mix.options.per == "row" and not mix.traits.endless}
    if any(mix.traits.indexed and mix.options.until == "first" for mix in by_row.values()):
        return True
    return not form.root.traits.endless and (not form.root.traits.indexed or () in by_row)
