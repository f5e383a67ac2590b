"""A mix's weights and sizes in one epoch, turned into each lane's draws."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from plait.core.context import Context, WeightPhases, from_step
from plait.order.draws import Draws, ExactDraws, RandomDraws, Weights
from plait.order.hashing import Ints
from plait.order.mixer import NEVER, EndlessMixer, Mixer, Phase
from plait.order.shuffle import lane_size

# Where lanes must be counted one by one, `stats()` counts only some of a large number.
_MOST_LANES, _SAMPLED_LANES = 64, 8


class MixOptions(NamedTuple):
    by: str = "rows"
    per: str = "row"
    method: str = "exact"
    until: str = "all"


def runs_forever(phases: Sequence[Weights], endless: Sequence[bool], options: MixOptions) -> bool:
    enough = any if options.until == "all" else all
    return all(enough(each for each, weight in zip(endless, phase, strict=True) if weight) for phase in phases)


class Mixing:
    """A mix by row has a sequence of draws for each lane. A mix by batch has one, with a draw for each step."""

    def __init__(
        self, context: Context, names: Sequence[str], phases: WeightPhases, options: MixOptions, measure: str | None
    ) -> None:
        self.context, self.names, self.options, self.measure = context, names, options, measure
        self.by_batch = options.per == "batch"
        none = [0.0] * len(names)
        self.weights = [(step, tuple(map(each.get, names, none))) for step, each in phases]
        self.sizes: list[int] = []
        self.rotations = [0] * len(names)  # by how many lanes each source's lanes are rotated
        self.endless = True
        self._mixer = lru_cache(2 * context.lanes)(self._new_mixer)
        self.draws = lru_cache(2 * context.lanes)(self._draws)
        self._phases = lru_cache(context.lanes)(self._phases_of)
        # Each lane's latest mixer, whose counts are still right after new weights.
        made_from = names, options, context.lanes, context.key("mix")
        self._earlier = context.runtime.remembered((context.path, "mixers"), made_from, dict[tuple[int, int], Mixer])

    def set_sizes(self, sizes: Sequence[int | None]) -> None:
        """The sizes come later than the rest, because a source is bound with a context that this object makes."""
        self.sizes = [NEVER if size is None else size for size in sizes]
        ends = [size is None for size in sizes]
        self.endless = all(ends) or runs_forever([each for _, each in self.weights], ends, self.options)
        if not self.endless and not self.by_batch:
            # Lanes cannot share a source evenly. Each source gives its leftover rows to the lanes after those that
            # got the previous source's, so that all lanes end within one row of each other.
            total = 0
            for index, weight in enumerate(self.weights[0][1]):
                self.rotations[index] = total % self.context.lanes
                total += self.sizes[index] if weight else 0

    def phases(self, lane: int) -> list[Phase]:
        """The weights, each from its first offset in the lane. Weights that hold for no row are left out."""
        # In the outermost mix, a step starts at the same offset in all lanes.
        return self._phases(lane if self.context.path else 0)

    def _phases_of(self, lane: int) -> list[Phase]:
        clock = self.context.clock
        starts = {clock(lane, step) if clock else 0: weights for step, weights in self.weights}
        return [Phase(*phase) for phase in starts.items()]

    def mixer(self, lane: int, pass_: int) -> Mixer:
        by_chance = self.options.method == "random"
        return self._mixer(0 if self.by_batch else lane, pass_ if by_chance else 0)

    def share(self, source: int, lane: int, offset: int) -> int:
        """How many of a lane's first `offset` rows come from a source."""
        if not self.by_batch:
            return int(self.mixer(lane, 0).given(offset)[source])
        steps = self.context.batches.step_at(offset * self.context.lanes) - self.context.first_step
        return int(self.mixer(0, 0).given(steps)[source]) // self.context.lanes

    def given_in_all_lanes(self, positions: int) -> Ints:
        """Each source's rows among the first so many positions of a mix by row."""
        lanes = self.context.lanes
        offset, rest = divmod(positions, lanes)
        if (
            self._only_endless()
            and self.options.method == "exact"
            and (len(self.weights) == 1 or not self.context.path)
        ):
            phases = [phase for phase in self.phases(0) if phase.start <= offset]
            draws = [ExactDraws(phase.weights, 0, lanes) for phase in phases]
            whole = ExactDraws.counts_of(draws, np.array([*(phase.start for phase in phases), offset]), lanes)
            last = [self.draws(lane, 0, phases[-1].weights).sources(offset, offset + 1)[0] for lane in range(rest)]
            total: Ints = whole.sum(axis=0) + np.bincount(np.array(last, np.int64), minlength=len(self.names))
            return total
        counted = range(0, lanes, 1 if lanes <= _MOST_LANES or not self.endless else lanes // _SAMPLED_LANES)
        total = np.sum([self.mixer(lane, 0).given(lane_size(positions, lane, lanes)) for lane in counted], axis=0)
        scaled: Ints = total if len(counted) == lanes else np.rint(total * (lanes / len(counted))).astype(np.int64)
        return scaled

    def source_context(self, source: int, timed: bool) -> Context:
        share, clock = partial(self.share, source), self.context.clock if timed else None
        source_clock = clock and (lambda lane, step: share(lane, clock(lane, step)))
        return replace(self.context, path=(*self.context.path, self.names[source]), clock=source_clock, share=share)

    def _draws(self, lane: int, pass_: int, weights: Weights) -> Draws:
        if self.options.method == "random":
            return RandomDraws(weights, self.context.key("mix", lane, pass_))
        if not self.by_batch:
            return ExactDraws(weights, lane, self.context.lanes)
        # Each seed and epoch gets its own order of sources, except under
        # until="first": there it would change the length.
        return ExactDraws(weights, 0, 1, self.context.key("mix") if self.options.until == "all" else 0)

    def _only_endless(self) -> bool:
        return min(self.sizes) == NEVER

    def _new_mixer(self, lane: int, pass_: int) -> Mixer:
        context, sizes = self.context, self.sizes
        if self.by_batch:
            steps = sorted({step for step, _ in [*self.weights, *context.batches.phases]})
            phases = [
                Phase(step - context.first_step, from_step(self.weights, step)[0][1], context.batches.size(step))
                for step in steps
            ]
        else:
            phases = self.phases(lane)
            sizes = [
                size if size == NEVER else lane_size(size, (lane - rotation) % context.lanes, context.lanes)
                for size, rotation in zip(sizes, self.rotations, strict=True)
            ]
        if self._only_endless():
            mixer = EndlessMixer(phases, partial(self.draws, lane, pass_), self._earlier.get((lane, pass_)))
            self._earlier[lane, pass_] = mixer
            return mixer
        return Mixer(
            phases,
            sizes,
            partial(self.draws, lane, pass_),
            until_first=self.options.until == "first",
            whole_units=self.by_batch and context.drop_last,
        )
