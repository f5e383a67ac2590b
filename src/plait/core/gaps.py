"""The last op of a pipeline, without the positions of excluded rows.

Endless lanes simply pass over them, with a cursor. Finite lanes must still end within a row of each other, so each
closes up its own gaps, and those that come out too long give their last rows to those that come out too short:

    lane 0    a0 a1 a2 a3             a0 a1 a2
    lane 1    b0 .. .. b3    gives    b0 b3 a3
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from plait.core.context import Context
from plait.core.protocols import Bound, Indexed, Slots
from plait.io.cancel import check_cancelled
from plait.order.grouping import offsets_of
from plait.order.hashing import Ints

_AT_ONCE = 2**18  # positions


def without_gaps(bound: Bound, context: Context) -> Bound:
    if not isinstance(bound, Indexed) or bound.gaps is None:
        return bound
    if bound.size is None:
        return bound.in_order(context)
    for step in bound.gaps.steps:
        bound = _closed_up(bound, context, step)
    return replace(bound, gaps=None)


def _closed_up(bound: Indexed, context: Context, step: int) -> Indexed:
    """Without the rows that are excluded from one step on. The rows before that step stay where they were."""
    size, gaps, lanes = bound.size, bound.gaps, context.lanes
    assert size is not None and gaps is not None
    found = [np.empty(0, np.int64)]
    for start in range(context.batches.position(max(step, context.first_step)), size, _AT_ONCE):
        check_cancelled()
        positions = np.arange(start, min(size, start + _AT_ONCE))
        found.append(positions[gaps.since(Slots(0 * positions, positions)) <= step])
    offsets, lane_of = np.divmod(np.concatenate(found), lanes)
    left, counts = size - len(offsets), np.bincount(lane_of, minlength=lanes)
    own, due = _lane_sizes(size, lanes) - counts, _lane_sizes(left, lanes)
    firsts, lacking, spare = offsets_of(counts), offsets_of((due - own).clip(0)), offsets_of((own - due).clip(0))
    # For each gap, its lane and the kept rows before it there, as one number that sorts by both.
    stride = size // lanes + 2
    keys = np.sort(lane_of * stride + offsets) - (np.arange(len(offsets)) - firsts[:-1].repeat(counts))

    def before(slots: Slots) -> Slots:
        offset, lane = np.divmod(slots.positions, lanes)
        borrowed = np.flatnonzero(offset >= own[lane])
        number = (lacking[lane] + offset - own[lane])[borrowed]
        lane[borrowed] = lender = spare.searchsorted(number, "right") - 1
        offset[borrowed] = due[lender] + number - spare[lender]
        offset += keys.searchsorted(lane * stride + offset, "right") - firsts[lane]
        return Slots(slots.passes, offset * lanes + lane)

    return Indexed(
        left,
        lambda slots: bound.fetch(before(slots)),
        lambda rows: bound.progress(rows * size / max(1, left)),
        gaps=gaps._replace(since=lambda slots: gaps.since(before(slots))),
        late=bound.late,
    )


def _lane_sizes(size: int, lanes: int) -> Ints:
    return size // lanes + (np.arange(lanes) < size % lanes)
