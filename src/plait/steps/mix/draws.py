"""A mix's weights and sizes in one epoch, turned into each lane's draws."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from plait.core.context import Context, WeightPhases, from_step
from plait.order.draws import Draws, ExactDraws, RandomDraws, Weights
from plait.order.mixer import NEVER, Mixer, Phase
from plait.order.shuffle import lane_size


class MixOptions(NamedTuple):
    by: str = "rows"
    per: str = "row"
    method: str = "exact"
    until: str = "all"


def runs_forever(phases: Sequence[Weights], endless: Sequence[bool], options: MixOptions) -> bool:
    enough = any if options.until == "all" else all
    return all(enough(ends for ends, weight in zip(endless, phase, strict=True) if weight) for phase in phases)


class Mixing:
    """A mix by row has a sequence of draws for each lane. A mix by batch has one, with a draw for each step."""

    def __init__(self, context: Context, names: Sequence[str], phases: WeightPhases, options: MixOptions) -> None:
        self.context, self.names, self.options = context, names, options
        self.by_batch = options.per == "batch"
        self.weights = [(step, tuple(each.get(name, 0.0) for name in names)) for step, each in phases]
        self.sizes: list[int] = []
        self.turns = [0] * len(names)  # by how many lanes each source's lanes are rotated
        self.endless = True
        self._mixer = lru_cache(2 * context.lanes)(self._new_mixer)
        self.draws = lru_cache(2 * context.lanes)(self._draws)

    def set_sizes(self, sizes: Sequence[int | None]) -> None:
        """Comes second, since binding a source takes its clock."""
        self.sizes = [NEVER if size is None else size for size in sizes]
        self.endless = runs_forever([each for _, each in self.weights], [size is None for size in sizes], self.options)
        if not self.endless and not self.by_batch:
            # Each source's odd rows go to the lanes after the last one's, so the lanes end within a row.
            total = 0
            for index, weight in enumerate(self.weights[0][1]):
                self.turns[index] = total % self.context.lanes
                total += self.sizes[index] if weight else 0

    def phases(self, lane: int) -> list[Phase]:
        """By lane offset. A phase that no row falls into is left out."""
        clock = self.context.clock
        starts = {clock(lane, step) if clock else 0: weights for step, weights in self.weights}
        return [Phase(*phase) for phase in starts.items()]

    def mixer(self, lane: int, pass_: int) -> Mixer:
        by_chance = self.options.method == "random"
        return self._mixer(0 if self.by_batch else lane, pass_ if by_chance else 0)

    def share(self, source: int, lane: int, offset: int) -> int:
        context = self.context
        if not self.by_batch:
            return int(self.mixer(lane, 0).given(offset)[source])
        return (
            int(self.mixer(0, 0).given(context.batches.step_at(offset * context.lanes) - context.first_step)[source])
            // context.lanes
        )

    def source_context(self, source: int, timed: bool) -> Context:
        share, clock = partial(self.share, source), self.context.clock if timed else None
        source_clock = clock and (lambda lane, step: share(lane, clock(lane, step)))
        return replace(self.context, path=(*self.context.path, self.names[source]), clock=source_clock, share=share)

    def _draws(self, lane: int, pass_: int, weights: Weights) -> Draws:
        if self.options.method == "random":
            return RandomDraws(weights, self.context.key("mix", lane, pass_))
        if not self.by_batch:
            return ExactDraws(weights, lane, self.context.lanes)
        # Where the length does not depend on it, each seed and epoch has its own order of sources.
        return ExactDraws(weights, 0, 1, self.context.key("mix") if self.options.until == "all" else 0)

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
                size if size == NEVER else lane_size(size, (lane - turn) % context.lanes, context.lanes)
                for size, turn in zip(sizes, self.turns, strict=True)
            ]
        return Mixer(
            phases,
            sizes,
            partial(self.draws, lane, pass_),
            until_first=self.options.until == "first",
            whole_units=self.by_batch and context.drop_last,
        )
