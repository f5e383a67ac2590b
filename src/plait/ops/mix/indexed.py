"""A mix of indexed sources: each position asked for becomes a position in one source."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from plait.core import Gaps, Indexed, Slots, SourcePath
from plait.core.protocols import Progress
from plait.ops.mix.mixing import Mixing
from plait.order.grouping import groups, side_by_side
from plait.order.hashing import Ints
from plait.order.mixer import NEVER, Mixer
from plait.rows import Rows


class Dealt(NamedTuple):
    """Slots, each with its source. They are sorted by lane, so that the sources need not sort them again."""

    order: Ints | slice  # the index that sorted them
    sources: Ints
    positions: Ints  # in the source


def indexed_mix(mixing: Mixing, sources: Sequence[Indexed]) -> Indexed:
    return _by_batch(mixing, sources) if mixing.by_batch else _by_row(mixing, sources)


def _by_row(mixing: Mixing, sources: Sequence[Indexed]) -> Indexed:
    lanes, rotations = mixing.context.lanes, np.array(mixing.rotations)

    def deal(slots: Slots) -> Dealt:
        offsets = slots.positions // lanes
        lane_of = slots.positions - offsets * lanes
        order, which, taken = _dealt(mixing, slots.passes * lanes + lane_of, offsets)
        lane_of = (lane_of[order] - rotations[which]) % lanes if rotations.any() else lane_of[order]
        return Dealt(order, which, taken * lanes + lane_of)

    def excluded_since(slots: Slots) -> Ints:
        order, which, positions = deal(slots)
        since, passes, places = np.full(len(which), NEVER), slots.passes[order], np.arange(len(which))[order]
        for source, at in groups(which):
            if gaps := sources[source].gaps:
                since[places[at]] = gaps.since(Slots(passes[at], positions[at]))
        return since

    if mixing.endless:
        size = NEVER
    elif len(mixing.weights) == 1 and mixing.options.until == "all":
        size = sum(size for size, weight in zip(mixing.sizes, mixing.weights[0][1], strict=True) if weight)
    else:
        size = mixing.mixer(0, 0).end()  # such a mix has one lane
    steps = sorted({step for source in sources if source.gaps for step in source.gaps.steps})
    gaps = Gaps(excluded_since, steps, size) if steps else None
    progress = _progress(sources, mixing.given_in_all_lanes)
    return Indexed(None if size >= NEVER else size, _fetcher(sources, deal), progress, gaps=gaps)


def _by_batch(mixing: Mixing, sources: Sequence[Indexed]) -> Indexed:
    batches, sizes, mixer = mixing.context.batches, np.array(mixing.sizes), mixing.mixer(0, 0)

    def deal(slots: Slots) -> Dealt:
        steps, within = batches.locate(slots.positions)
        order, which, taken = _dealt(mixing, slots.passes * mixing.context.lanes, steps - batches.first_step)
        return Dealt(order, which, taken + within[order])

    def filled(starts: Ints) -> Ints:
        _, which, positions = deal(Slots(np.zeros_like(starts), starts))  # of one pass, so in their own order
        left: Ints = sizes[which] - positions
        return left

    def given(positions: int) -> Ints:
        return mixer.given(batches.step_at(positions) - batches.first_step)

    end = NEVER if mixing.endless else mixer.end()
    size = None if end == NEVER else batches.position(batches.first_step + end)
    return Indexed(size, _fetcher(sources, deal), _progress(sources, given), filled, _short_rows(mixing, mixer))


def _short_rows(mixing: Mixing, mixer: Mixer) -> int:
    step, size = mixing.context.batches.phases[-1]
    left = np.array(mixing.sizes) - mixer.given(step - mixing.context.first_step)
    drawn = np.any([weights for _, weights in mixing.weights], axis=0) & (np.array(mixing.sizes) < NEVER)
    return int((left % size)[drawn].sum())


def _dealt(mixing: Mixing, labels: Ints, offsets: Ints) -> Dealt:
    """For each offset, the source drawn and its rows before that. A label is pass * lanes + lane."""
    order, lanes = side_by_side(labels)
    offsets, which, taken = offsets[order], np.empty_like(offsets), np.empty_like(offsets)
    for label, places in lanes:
        pass_, lane = divmod(label, mixing.context.lanes)
        start, stop = int(offsets[places].min()), int(offsets[places].max()) + 1
        sources, before = mixing.mixer(lane, pass_).deal(start, stop)
        wanted = offsets[places] - start
        which[places], taken[places] = sources[wanted], before[wanted]
    return Dealt(order, which, taken)


def _fetcher(sources: Sequence[Indexed], deal: Callable[[Slots], Dealt]) -> Callable[[Slots], Rows]:
    def fetch(slots: Slots) -> Rows:
        order, which, positions = deal(slots)
        asked, passes, places = groups(which), slots.passes[order], np.arange(len(which))[order]
        parts = [sources[source].fetch(Slots(passes[at], positions[at])) for source, at in asked]
        return Rows.interleave(parts, [places[at] for _, at in asked])

    return fetch


def _progress(sources: Sequence[Indexed], given: Callable[[int], Ints]) -> Progress:
    def progress(positions: float) -> dict[SourcePath, float]:
        each = zip(sources, given(round(positions)).tolist(), strict=True)
        return {path: passes for source, rows in each for path, passes in source.progress(rows).items()}

    return progress
