"""One lane of a mix over sources of known size: who gives each row, as weights change and sources end.

A source leaves at the first draw that it cannot fill, and that draw is made again among the rest. New
weights bring every source back in. Between two such events lies a span with one sequence of draws.
"""

from __future__ import annotations

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from plait.order.draws import Draws, ExactDraws, Weights
from plait.order.grouping import offsets_of, sort_labels
from plait.order.hashing import Ints

NEVER = 2**62  # an offset or size that no run reaches


class Phase(NamedTuple):
    start: int  # the offset from which it holds
    weights: Weights
    unit: int = 1  # rows given for each draw


@dataclass(frozen=True)
class _Span:
    start: int
    stop: int
    phase: int
    weights: Weights
    draws: Draws
    given: Ints  # each source's rows before the span
    leaver: int | None  # the source that runs out at its end; None if it ends because the next phase begins
    drawn: Ints  # how often each source is drawn in it; needed only if another span follows


class Mixer:
    def __init__(
        self,
        phases: Sequence[Phase],
        sizes: Sequence[int],
        draws: Callable[[Weights], Draws],
        *,
        until_first: bool = False,
        whole_units: bool = False,
    ) -> None:
        self._phases, self._sizes, self._draws = phases, np.array(sizes, np.int64), draws
        self._until_first, self._whole_units = until_first, whole_units
        self._spans: list[_Span] = []
        self._ended = self._is_empty = not any(phases[0].weights)
        self._lock = threading.RLock()  # all lanes share the one mixer of a mix by batch
        self._latest = (0, np.zeros(len(sizes), np.int64))  # reading on from here needs no counting

    def end(self) -> int:
        """The offset at which the mix ends, or NEVER."""
        self._reach(NEVER)
        return self._spans[-1].stop if self._spans else 0

    def given(self, offset: int) -> Ints:
        """Each source's rows before an offset."""
        latest, given = self._latest
        if offset == latest or self._is_empty:
            return given
        span = self._span_at(offset)
        offset = min(offset, span.stop)
        drawn = span.draws.counts(span.start, offset)
        counted: Ints = np.minimum(span.given + drawn * self._phases[span.phase].unit, self._sizes)
        return counted

    def deal(self, start: int, stop: int) -> tuple[Ints, Ints]:
        """For each offset of a range: the source drawn, and how many rows it had given before."""
        given = self.given(start)
        dealt = []
        while start < stop:
            span = self._span_at(start)
            assert start < span.stop, "dealt past the end of a mix"
            sources = span.draws.sources(start, min(stop, span.stop))
            counts = np.bincount(sources, minlength=len(given))
            unit = self._phases[span.phase].unit
            rank = np.empty_like(sources)  # among all draws, sorted by source
            rank[sort_labels(sources, len(given))] = np.arange(0, len(sources) * unit, unit)
            dealt.append((sources, rank + (given - offsets_of(counts)[:-1] * unit)[sources]))
            given = np.minimum(given + counts * unit, self._sizes)
            start += len(sources)
        self._latest = (stop, given)
        return np.concatenate([part[0] for part in dealt]), np.concatenate([part[1] for part in dealt])

    def _span_at(self, offset: int) -> _Span:
        self._reach(offset)
        return self._spans[bisect_right(self._spans, offset, key=lambda span: span.start) - 1]

    def _reach(self, offset: int) -> None:
        """Works out the spans as far as an offset."""
        with self._lock:
            if not self._ended and not self._spans:
                self._add_span(0, 0, self._phases[0].weights, np.zeros(len(self._sizes), np.int64))
            while not self._ended and self._spans[-1].stop <= min(offset, NEVER - 1):
                last = self._spans[-1]
                if last.leaver is None:
                    phase, weights = last.phase + 1, self._phases[last.phase + 1].weights
                elif self._until_first:
                    phase, weights = last.phase, ()
                else:
                    phase, weights = last.phase, (*last.weights[: last.leaver], 0.0, *last.weights[last.leaver + 1 :])
                given = np.minimum(last.given + last.drawn * self._phases[last.phase].unit, self._sizes)
                self._add_span(last.stop, phase, weights, given)

    def _add_span(self, start: int, phase: int, weights: Weights, given: Ints) -> None:
        self._ended = not any(weights)
        if self._ended:
            return
        draws, unit = self._draws(weights), self._phases[phase].unit
        stop = self._phases[phase + 1].start if phase + 1 < len(self._phases) else NEVER
        left = self._sizes - given
        turns, shares = left // unit if self._whole_units else -(-left // unit), np.array(weights)
        suspects, leaver, drawn = (shares > 0) & (self._sizes < NEVER), None, 0 * given
        # The source that is likely to run out first is searched first. One count then clears most of the others.
        while True:
            if suspects.any():
                source = int(np.where(suspects, turns / np.where(suspects, shares, 1), np.inf).argmin())
                offset = _offset_of_draw(draws, source, int(turns[source]), start, stop, gallop=leaver is None)
                stop, leaver = (offset, source) if offset < stop else (stop, leaver)
                suspects[source] = False
            if stop < NEVER:
                drawn = draws.counts(start, stop)
                suspects &= drawn > turns
            if not suspects.any():
                break
        self._spans.append(_Span(start, stop, phase, weights, draws, given, leaver, drawn))


class EndlessMixer(Mixer):
    """Over sources that never end, each phase is one span. So thousands of them can be counted in one go."""

    def __init__(self, phases: Sequence[Phase], draws: Callable[[Weights], Draws], earlier: Mixer | None) -> None:
        """`earlier` had the same draws, and perhaps the same phases up to its last. Its counts are taken over."""
        super().__init__(phases, [NEVER] * len(phases[0].weights), draws)
        self._given = np.zeros((1, len(self._sizes)), np.int64)  # before each phase, as far as they have been counted
        if isinstance(earlier, EndlessMixer):
            given = earlier._given
            if earlier._phases[: len(given)] == phases[: len(given)]:
                self._given = given

    def end(self) -> int:
        return NEVER

    def _span_at(self, offset: int) -> _Span:
        phases = self._phases
        number = bisect_right(phases, offset, key=lambda phase: phase.start) - 1
        with self._lock:
            if uncounted := phases[len(self._given) - 1 : number]:
                edges = np.array([*(phase.start for phase in uncounted), phases[number].start])
                drawn = _counts([self._draws(phase.weights) for phase in uncounted], edges)
                units = np.array([[phase.unit] for phase in uncounted])
                self._given = np.concatenate([self._given, self._given[-1] + (drawn * units).cumsum(axis=0)])
        start, weights, _ = phases[number]
        stop = phases[number + 1].start if number + 1 < len(phases) else NEVER
        return _Span(start, stop, number, weights, self._draws(weights), self._given[number], None, self._given[0])


def _counts(draws: Sequence[Draws], edges: Ints) -> Ints:
    exact = [each for each in draws if isinstance(each, ExactDraws)]
    if len(exact) > 1:
        return ExactDraws.counts_of(exact, edges)
    return np.array([each.counts(*edge) for each, edge in zip(draws, pairwise(edges.tolist()), strict=True)])


def _offset_of_draw(draws: Draws, source: int, skipped: int, start: int, stop: int, gallop: bool) -> int:
    """Where a source is drawn after `skipped` draws of it from `start`, or `stop` if not before that."""
    before = draws.count(source, start) + skipped
    reach = skipped + 1 if gallop else stop - start
    while draws.count(source, min(start + reach, stop)) <= before:
        if start + reach >= stop or reach > 2**44:
            return stop
        reach *= 2
    offsets = range(start, min(start + reach, stop))
    return start + bisect_left(offsets, True, key=lambda offset: draws.count(source, offset + 1) > before)
